"""Writes one rank's part of a version. Its files count for nothing until a manifest names them."""

import contextlib
from collections.abc import Iterator, Sequence

import msgspec
import xxhash

from rollout_fleet.runtime import randomness
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.delta.diff import Diff, diff_tensors
from rollout_fleet.weights.folder import Destination
from rollout_fleet.weights.format.blocks import Block, BlockRange, Tensors, bytes_in, partition
from rollout_fleet.weights.format.manifest import Piece
from rollout_fleet.weights.format.tensor_file import build_header
from rollout_fleet.weights.parallel import THREADS, in_parallel, merged
from rollout_fleet.weights.store.process_group import ProcessGroup

MAX_DELTA_FRACTION = 0.4
"""A delta is given up once it passes this fraction of the full version. That also bounds its memory."""
_PIECE_BYTES = 8 * 2**20
_SMALLEST_SHARD = 64 * 2**20
_LARGEST_SHARD = 4 * 2**30

_NumberedPatch = tuple[int, bytes]


class RankOutput(msgspec.Struct):
    """What one rank wrote: the hashes of its tensors, and either shards of them or pieces of a delta."""

    hashes: dict[str, str]
    files: list[str] = []
    pieces: list[Piece] = []


class Draft:
    """One rank's files. Their names are random, so two writers of a version cannot spoil each other's."""

    def __init__(self, folder: Destination, tensors: Tensors, process_group: ProcessGroup) -> None:
        self._folder = folder
        self._tensors = tensors
        self._ranges = process_group.own_ranges(tensors.ranges)
        # A rank that was given little of the model must not make the whole group give up a delta.
        own_bytes = max(bytes_in(self._ranges), tensors.nbytes / process_group.size)
        self._max_delta_bytes = MAX_DELTA_FRACTION * own_bytes
        self._diff: Diff | None = None
        self._names: list[str] = []

    def encode_delta(self, base: Tensors) -> bool:
        """Encodes the changes from `base` in memory, and returns whether they are few enough for a delta."""
        self._diff = diff_tensors(base, self._tensors, self._ranges, self._max_delta_bytes)
        return self._diff is not None

    def write_pieces(self) -> RankOutput:
        """Writes the delta that `encode_delta` made."""
        assert self._diff
        batches = _batch_into_pieces(sorted(self._diff.patches.items()))
        return RankOutput(self._diff.hashes, pieces=in_parallel(self._write_piece, batches, THREADS))

    def write_shards(self) -> RankOutput:
        """Writes the tensors in full, as one safetensors file for each thread where their size allows."""
        self._diff = None
        nbytes = bytes_in(self._ranges)
        count = max(min(THREADS, nbytes // _SMALLEST_SHARD), nbytes // _LARGEST_SHARD + 1)
        shards = [ranges for ranges in partition(self._ranges, count) if ranges]
        written = in_parallel(self._write_shard, shards, THREADS)
        return RankOutput(merged(hashes for _, hashes in written), files=[name for name, _ in written])

    def discard(self) -> None:
        """Removes the files, as far as the storage allows."""
        with contextlib.suppress(OSError):
            for name in self._names:
                self._folder.remove(name)

    def _write_piece(self, patches: Sequence[_NumberedPatch]) -> Piece:
        name = self._new_name("patches")
        data = b"".join(patch for _, patch in patches)
        self._folder.write(name, data)
        lengths = tuple((number, len(patch)) for number, patch in patches)
        return Piece(name, xxhash.xxh3_128_hexdigest(data), lengths)

    def _write_shard(self, ranges: Sequence[BlockRange]) -> tuple[str, dict[str, str]]:
        """Returns the file's name, and the hashes of the very bytes that went into it."""
        name = self._new_name("safetensors")
        with self._folder.create(name) as write:

            def write_block(_: Block, parts: Sequence[Bits]) -> None:
                for part in parts:
                    write(part.data)

            write(build_header(self._tensors.tensor_specs, ranges))
            writing = self._tensors.watched(write_block)
            return name, merged(writing.hash_range(blocks) for blocks in ranges)

    def _new_name(self, suffix: str) -> str:
        name = f"{randomness.token_hex(8)}.{suffix}"
        self._names.append(name)
        return name


def _batch_into_pieces(patches: Sequence[_NumberedPatch]) -> Iterator[list[_NumberedPatch]]:
    batch, nbytes = [], 0
    for number, patch in patches:
        batch.append((number, patch))
        nbytes += len(patch)
        if nbytes >= _PIECE_BYTES:
            yield batch
            batch, nbytes = [], 0
    if batch:
        yield batch
