"""Reads the deltas that SkyRL's trainer writes.

Each is a folder `delta-N` with a manifest. For every tensor that changed, it holds the XOR of the old and the
new bytes, compressed with zstd. The first delta builds on the base model.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from typing import Annotated, Literal, NamedTuple

import msgspec
import numpy as np
import xxhash
import zstandard

from rollout_fleet.protocol.served_model import ServedModel
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.blocks import Block, Span, Tensors
from rollout_fleet.weights.format.tensor_file import read_tensors
from rollout_fleet.weights.parallel import NETWORK_THREADS, THREADS, in_parallel

MAX_CHAIN = 100_000
_MANIFEST = "manifest.json"
_THREADS = min(THREADS, 4)
"""Few threads read at once, since each holds twice the bytes of a whole tensor."""
_Number = Annotated[int, msgspec.Meta(ge=0, le=MAX_CHAIN)]


class _Record(msgspec.Struct):
    """A manifest's entry for one changed tensor. The checksum is that of its new bytes."""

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


class _Step(NamedTuple):
    """One delta's change to one tensor."""

    folder: Folder
    record: _Record


def is_delta(folder: Folder) -> bool:
    name = folder.uri.rstrip("/").rpartition("/")[2]
    return name.startswith("delta-") and folder.has(_MANIFEST)


def open_deltas(
    folder: Folder,
    base: Folder | None,
    find_held: Callable[[str], Tensors | None],
    served: ServedModel | None = None,
) -> tuple[str, Checkpoint]:
    """Returns an id for the delta in `folder`, and the way to read the weights that it leads to.

    The chain is followed back until `find_held` returns the weights for a delta's id. If it never does, the
    chain starts at `base`, which must be the `served` model.
    """
    own_id, manifest = _read_manifest(folder)
    steps: dict[str, list[_Step]] = defaultdict(list)  # Each tensor's steps, newest first.
    current = folder
    start = None
    nbytes = 0
    while start is None:
        for record in manifest.tensors:
            steps[record.name].append(_Step(current, record))
            nbytes += record.compressed_num_bytes
        previous = manifest.base_version
        if previous >= manifest.version:
            raise BadWeights(f"{current}/{_MANIFEST} is damaged: it builds on a later version.")
        if previous == 0:
            start = _open_base(base or folder.parent / "base", served)
            nbytes += start.nbytes
        else:
            current = folder.parent / f"delta-{previous:08d}"
            delta_id, manifest = _read_manifest(current)
            if manifest.version != previous:
                raise BadWeights(f"{current}/{_MANIFEST} is that of version {manifest.version}.")
            start = find_held(delta_id)

    if unknown := steps.keys() - start.tensor_specs.keys():
        raise BadWeights(f"{folder} changes tensor {min(unknown)}, which its base does not have.")
    hashes = {name: newest.record.checksum for name, (newest, *_) in steps.items()}
    tensors = Tensors(start.tensor_specs, _XorReader(start, steps).read, _THREADS)
    return own_id, Checkpoint(str(folder), tensors, folders=(folder,), hashes=hashes, known_bytes=nbytes)


def _read_manifest(folder: Folder) -> tuple[str, _Manifest]:
    """Returns a delta's id and manifest. The id is a hash, since a restarted trainer reuses the folders."""
    text = folder.read_text(_MANIFEST)
    try:
        return xxhash.xxh3_128_hexdigest(text), msgspec.json.decode(text, type=_Manifest)
    except (ValueError, RecursionError) as error:
        raise BadWeights(f"{folder}/{_MANIFEST} is not that of a SkyRL delta: {error}.") from error


def _open_base(folder: Folder, served: ServedModel | None) -> Tensors:
    try:
        checkpoint = open_checkpoint(folder)
    except IncompleteWeights as error:
        message = f"{error} SkyRL's deltas begin at the base model, so put a copy there."
        raise IncompleteWeights(message, error.progress) from error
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
        spec = base.tensor_specs[name]
        expected = served.weight_samples[name]
        nbytes = min(spec.nbytes, len(expected) * spec.width)
        (data,) = base.read(Block(0, 0, nbytes, spec.width, (Span(name, 0, nbytes),)))
        return _as_floats(spec.dtype, data) != expected

    names = sorted(base.tensor_specs.keys() & served.weight_samples.keys())
    results = in_parallel(differs, names, NETWORK_THREADS)
    return names[results.index(True)] if any(results) else None


def _as_floats(dtype: str, data: Bits) -> list[float] | None:
    """Returns the values as the engine samples them, or None for a dtype that it does not sample."""
    if dtype == "BF16":  # It is the upper half of a float32.
        floats = (data.view("<u2").astype("<u4") << 16).view("<f4")
    elif dtype in ("F16", "F32"):
        floats = data.view("<f2" if dtype == "F16" else "<f4").astype("f4")
    else:
        return None
    values: list[float] = np.nan_to_num(floats).tolist()
    return values


class _LastMask(threading.local):
    """The mask of the tensor that a thread read last. One thread reads all of a tensor's blocks in turn."""

    name: str | None = None
    mask: Bits


class _XorReader:
    """Reads blocks of `start` with every step applied."""

    def __init__(self, start: Tensors, steps: dict[str, list[_Step]]) -> None:
        self._start = start
        self._steps = steps
        folders = {step.folder.uri: step.folder for each in steps.values() for step in each}
        self._open_payloads = cache(lambda uri, file: read_tensors(folders[uri], file))
        self._last = _LastMask()

    def read(self, block: Block) -> list[Bits]:
        parts = zip(block.spans, self._start.read(block), strict=True)
        return [
            part ^ self._mask(name)[start:end] if name in self._steps else part
            for (name, start, end), part in parts
        ]

    def _mask(self, name: str) -> Bits:
        """Returns the XOR of all of a tensor's steps."""
        last = self._last
        if last.name != name:
            nbytes = self._start.tensor_specs[name].nbytes
            last.name = None
            last.mask = np.zeros(nbytes, np.uint8)
            for folder, record in self._steps[name]:
                last.mask ^= self._unpack(folder, record, nbytes)
            last.name = name
        return last.mask

    def _unpack(self, folder: Folder, record: _Record, nbytes: int) -> Bits:
        """Returns one step's bytes. It stops at the tensor's size, however large the payload unpacks."""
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
