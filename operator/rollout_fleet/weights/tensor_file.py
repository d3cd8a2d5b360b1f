"""Reads and writes safetensors files in chunks.

The safetensors library maps a file and returns whole tensors. A mapped file that shrinks on a shared volume
kills the process, and its numpy reader has no bfloat16, so the plain format is handled here.
"""

import math
import os
import struct
import threading
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash

from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.tensor import CHUNK_BYTES, ITEM_BYTES, THREADS, RawTensor, is_finite

MAX_HEADER_BYTES = 100 * 2**20
_Size = Annotated[int, msgspec.Meta(ge=0)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=16)]
    data_offsets: tuple[_Size, _Size]


def read_tensors(path: Path) -> dict[str, RawTensor]:
    """Checks the header against the file's size. The tensors' bytes are read when they are asked for."""
    size = path.stat().st_size
    data_start, entries = _read_header(path, size)
    tensors, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        if entry.dtype not in ITEM_BYTES:
            raise BadWeights(f"{path}: tensor {name} has the unknown dtype {entry.dtype[:32]}.")
        start, end = end, end + math.prod(entry.shape) * ITEM_BYTES[entry.dtype]
        if entry.data_offsets != (start, end):
            raise BadWeights(f"{path} is damaged: the offsets of tensor {name} do not fit its shape.")
        chunks = partial(_read_chunks, path, data_start + start, data_start + end)
        tensors[name] = RawTensor(entry.dtype, entry.shape, chunks)
    if size < data_start + end:
        raise IncompleteWeights(f"{path} is cut short: it has {size} of {data_start + end} bytes.")
    if size > data_start + end:
        raise BadWeights(f"{path} is damaged: it has {size} bytes, but its header says {data_start + end}.")
    return tensors


def _read_header(path: Path, size: int) -> tuple[int, dict[str, _HeaderEntry]]:
    with path.open("rb") as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise BadWeights(f"{path} is a Git LFS pointer. Run `git lfs pull` to fetch the weights.")
        if length > MAX_HEADER_BYTES:
            raise BadWeights(f"{path} is not a safetensors file, or its header is damaged.")
        if size < 8 + length:
            raise IncompleteWeights(f"{path} is cut short inside its header.")
        header = file.read(length)
    try:
        raw = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        raw.pop("__metadata__", None)
        return 8 + length, {name: msgspec.json.decode(raw[name], type=_HeaderEntry) for name in raw}
    except (ValueError, RecursionError) as error:
        raise BadWeights(f"{path} has a damaged header: {error}.") from error


def _read_chunks(path: Path, start: int, end: int) -> Iterator[memoryview]:
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, end, CHUNK_BYTES):
            wanted = min(CHUNK_BYTES, end - offset)
            chunk = file.read(wanted)
            if len(chunk) < wanted:
                raise IncompleteWeights(f"{path} was cut short while it was being read.")
            yield memoryview(chunk)


def write_tensors(
    path: Path,
    tensors: Mapping[str, RawTensor],
    *,
    finite: Collection[str] = (),
    stop: threading.Event | None = None,
) -> dict[str, str]:
    """Writes one file and returns the hash of each tensor, taken from the very bytes that were written.

    Tensors named in `finite` may hold no NaN or infinity. Setting `stop` raises InterruptedError.
    """
    header, offsets = _build_header(tensors)

    def write_one(descriptor: int, name: str) -> str:
        tensor, offset, hasher = tensors[name], offsets[name], xxhash.xxh3_128()
        for chunk in tensor.chunks():
            if stop and stop.is_set():
                raise InterruptedError
            if name in finite and not is_finite(tensor.dtype, chunk):
                raise BadWeights(f"Tensor {name} holds a NaN or an infinity.")
            hasher.update(chunk)
            offset = _write_at(descriptor, chunk, offset)
        return hasher.hexdigest()

    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(THREADS) as pool:
        _write_at(file.fileno(), memoryview(header), 0)
        return dict(zip(offsets, pool.map(partial(write_one, file.fileno()), offsets), strict=True))


def _write_at(descriptor: int, data: memoryview, offset: int) -> int:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    return offset


def _build_header(tensors: Mapping[str, RawTensor]) -> tuple[bytes, dict[str, int]]:
    """The header's bytes, and each tensor's place in the file. Wide dtypes go first, to stay aligned."""
    entries, end = {}, 0
    for name in sorted(tensors, key=lambda name: (-ITEM_BYTES[tensors[name].dtype], name)):
        tensor = tensors[name]
        entries[name] = _HeaderEntry(tensor.dtype, tensor.shape, (end, end + tensor.nbytes))
        end += tensor.nbytes
    text = msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})
    text += b" " * (-len(text) % 8)
    header = struct.pack("<Q", len(text)) + text
    return header, {name: len(header) + entry.data_offsets[0] for name, entry in entries.items()}
