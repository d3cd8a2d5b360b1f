"""Applies deltas to a model. Their pieces are first fetched into a local folder, and checked on the way."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from rollout_fleet.runtime.durable import write_atomically
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.host_copy import Changes
from rollout_fleet.weights.delta.codec import DamagedPatch, decode_patch
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.blocks import Block, Scratch, Tensors
from rollout_fleet.weights.format.manifest import Piece, VersionManifest
from rollout_fleet.weights.parallel import NETWORK_THREADS, in_parallel


@dataclass(frozen=True)
class Delta:
    """A version that is stored as a delta, with a way to read its pieces from a store or a peer."""

    where: str
    """What error messages call it."""
    manifest: VersionManifest
    read_piece: Callable[[Piece], bytes | memoryview]

    def fetch(self, into: Path, on_piece: Callable[[], None] = lambda: None) -> None:
        """Saves each piece in a local folder, under its hash. Raises BadWeights if it has another hash."""

        def fetch_one(piece: Piece) -> None:
            data = self.read_piece(piece)
            if xxhash.xxh3_128_hexdigest(data) != piece.hash:
                raise BadWeights(f"{self.where}/{piece.file} is damaged: it does not match the manifest.")
            write_atomically(into / piece.hash, data)
            on_piece()

        in_parallel(fetch_one, self.manifest.pieces, NETWORK_THREADS)


class Patches:
    """The patches of one delta whose pieces have been fetched into the folder `pieces`."""

    def __init__(self, delta: Delta, pieces: Path) -> None:
        self._where = delta.where
        self._locations: dict[int, tuple[Path, int, int]] = {}
        """The file, offset and length of each block's patch."""
        for piece in delta.manifest.pieces:
            path, offset = pieces / piece.hash, 0
            for number, length in piece.patches:
                self._locations[number] = path, offset, length
                offset += length

    def apply(self, block: Block, values: Bits) -> Changes | None:
        """Patches the block's `values` in place. Returns what changed, or None if it has no patch."""
        if block.number not in self._locations:
            return None
        try:
            indices, steps = decode_patch(self._read_patch(block), block.nbytes, block.width)
        except DamagedPatch as error:
            name = block.spans[0].name
            raise BadWeights(f"{self._where} is damaged in the patch for tensor {name}: {error}.") from error
        old = values.take(indices)
        new = np.add(steps, old, out=steps)
        values[indices] = new
        return Changes(indices, old, new)

    def _read_patch(self, block: Block) -> bytes:
        path, offset, length = self._locations[block.number]
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)


def patched(base: Tensors, chain: Sequence[Patches]) -> Tensors:
    """Returns `base` with a chain of deltas applied to each block as it is read."""
    if not chain:
        return base
    scratch = Scratch()

    def read(block: Block) -> list[Bits]:
        data = np.concatenate(base.read(block), out=scratch.for_block(block))
        for patches in chain:
            patches.apply(block, data.view(f"<u{block.width}"))
        return block.split(data)

    return replace(base, read=read)
