"""Reads SkyRL's deltas: folders `delta-N`, each changed tensor XORed with the last and compressed."""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from itertools import compress
from typing import Annotated, Literal

import msgspec
import numpy as np
import xxhash
import zstandard

from rollout_fleet.protocol.served_model import ServedModel
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.blocks import NETWORK_THREADS, THREADS, Block, Span, Tensors, in_parallel
from rollout_fleet.weights.format.tensor_file import read_tensors

MAX_CHAIN = 100_000
_MANIFEST = "manifest.json"
_THREADS = min(THREADS, 4)
"""Each holds a whole tensor twice over."""
_Number = Annotated[int, msgspec.Meta(ge=0, le=MAX_CHAIN)]


class _Record(msgspec.Struct):
    name: str
    payload_file: str
    payload_key: str
    compressed_num_bytes: int
    checksum: str
    checksum_algorithm: Literal["xxh3-128"] = "xxh3-128"


class _Manifest(msgspec.Struct):
    version: _Number
    base_version: _Number
    tensors: list[_Record]


def is_delta(folder: Folder) -> bool:
    return folder.uri.rstrip("/").rpartition("/")[2].startswith("delta-") and folder.has(_MANIFEST)


def open_deltas(
    folder: Folder,
    base: Folder | None,
    find_held: Callable[[str], Tensors | None],
    served: ServedModel | None = None,
) -> tuple[str, Checkpoint]:
    """Also returns a name for this delta. A chain goes back no further than to one that `find_held` knows.

    If it goes back to its base, that must be the `served` model.
    """
    own_name, manifest = _read_manifest(folder)
    steps: dict[str, list[tuple[Folder, _Record]]] = defaultdict(list)
    link, start, nbytes = folder, None, 0
    while start is None:
        for record in manifest.tensors:
            steps[record.name].append((link, record))
            nbytes += record.compressed_num_bytes
        if manifest.base_version >= manifest.version:
            raise BadWeights(f"{link}/{_MANIFEST} is damaged: it builds on a later version.")
        if manifest.base_version == 0:
            start = _open_base(base or folder.parent / "base", served)
            nbytes += start.nbytes
        else:
            link, number = folder.parent / f"delta-{manifest.base_version:08d}", manifest.base_version
            name, manifest = _read_manifest(link)
            if manifest.version != number:
                raise BadWeights(f"{link}/{_MANIFEST} is that of version {manifest.version}.")
            start = find_held(name)
    if unknown := steps.keys() - start.tensor_specs.keys():
        raise BadWeights(f"{folder} changes tensor {min(unknown)}, which its base does not have.")
    hashes = {name: records[0][1].checksum for name, records in steps.items()}
    tensors = Tensors(start.tensor_specs, _Changed(start, steps).read, _THREADS)
    return own_name, Checkpoint(str(folder), tensors, folders=(folder,), hashes=hashes, known_bytes=nbytes)


def _read_manifest(folder: Folder) -> tuple[str, _Manifest]:
    """A trainer that starts again uses the same folders, so a delta is named by its contents."""
    text = folder.read_text(_MANIFEST)
    try:
        return xxhash.xxh3_128_hexdigest(text), msgspec.json.decode(text, type=_Manifest)
    except (ValueError, RecursionError) as error:
        raise BadWeights(f"{folder}/{_MANIFEST} is not that of a SkyRL delta: {error}.") from error


def _open_base(folder: Folder, served: ServedModel | None) -> Tensors:
    try:
        checkpoint = open_checkpoint(folder)
    except IncompleteWeights as error:
        raise IncompleteWeights(
            f"{error} SkyRL's deltas begin at the base model, so put a copy there."
        ) from error
    if checkpoint.deltas:
        raise BadWeights(f"{folder} is a delta itself. SkyRL's deltas begin at a whole checkpoint.")
    if served and (name := _find_difference(checkpoint.start, served)):
        raise BadWeights(
            f"SkyRL's deltas begin at {folder}, but that is not the fleet's model, {served.name}: "
            f"their {name} differ. Put a copy of that model there, and start the trainer from it."
        )
    return checkpoint.start


def _find_difference(base: Tensors, served: ServedModel) -> str | None:
    """Returns a tensor in which the base differs from the values that the engine sampled at its start.

    A delta has checksums only of the tensors that it changes, so nothing else vouches for the others.
    """

    def differs(name: str) -> bool:
        spec, expected = base.tensor_specs[name], served.weight_samples[name]
        nbytes = min(spec.nbytes, len(expected) * spec.width)
        (data,) = base.read(Block(0, 0, nbytes, spec.width, (Span(name, 0, nbytes),)))
        return _as_floats(spec.dtype, data) != expected

    names = sorted(base.tensor_specs.keys() & served.weight_samples.keys())
    return next(compress(names, in_parallel(differs, names, NETWORK_THREADS)), None)


def _as_floats(dtype: str, data: Bits) -> list[float] | None:
    if dtype == "BF16":  # it is the upper half of a float32
        dtype, data = "F32", data.view("<u2").astype("<u4") << 16
    if dtype not in ("F16", "F32"):
        return None
    values: list[float] = np.nan_to_num(data.view("<f2" if dtype == "F16" else "<f4").astype("f4")).tolist()
    return values


class _Changed:
    """One thread reads all of a tensor's blocks in turn, so it keeps the changes of the last that it read."""

    def __init__(self, start: Tensors, steps: dict[str, list[tuple[Folder, _Record]]]) -> None:
        self._start = start
        self._steps = steps
        self._open_payloads = cache(lambda uri, file: read_tensors(self._folders[uri], file))
        self._folders = {folder.uri: folder for records in steps.values() for folder, _ in records}
        self._last = threading.local()

    def read(self, block: Block) -> list[Bits]:
        parts = zip(block.spans, self._start.read(block), strict=True)
        return [
            part ^ self._changes(name)[start:end] if name in self._steps else part
            for (name, start, end), part in parts
        ]

    def _changes(self, name: str) -> Bits:
        if getattr(self._last, "name", None) != name:
            self._last.name, self._last.changes = (
                None,
                np.zeros(self._start.tensor_specs[name].nbytes, np.uint8),
            )
            for folder, record in self._steps[name]:
                self._last.changes ^= self._unpack(folder, record, len(self._last.changes))
            self._last.name = name
        changes: Bits = self._last.changes
        return changes

    def _unpack(self, folder: Folder, record: _Record, nbytes: int) -> Bits:
        """No more is ever unpacked than the tensor has."""
        where = f"{folder}/{record.payload_file}"
        payload = self._open_payloads(folder.uri, record.payload_file).get(record.payload_key)
        if payload is None or payload.spec.nbytes > 2 * nbytes + 1024:
            raise BadWeights(f"{where} is damaged: it has no payload that fits tensor {record.name}.")
        try:
            packed = payload.read(0, payload.spec.nbytes).tobytes()
            data = zstandard.ZstdDecompressor().stream_reader(packed).read(nbytes + 1)
        except zstandard.ZstdError as error:
            raise BadWeights(f"{where} is damaged at tensor {record.name}: {error}.") from error
        if len(data) != nbytes:
            raise BadWeights(f"{where} was made from another base: tensor {record.name} has another size.")
        return np.frombuffer(data, np.uint8)
