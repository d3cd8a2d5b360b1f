"""Applies a chain of deltas, whose pieces are first copied to a local folder."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash

from rollout_fleet.runtime import randomness
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.delta.codec import DamagedPatch, decode_patch
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.blocks import NETWORK_THREADS, Block, Scratch, Tensors, in_parallel
from rollout_fleet.weights.format.manifest import Piece, VersionManifest


@dataclass(frozen=True)
class Delta:
    where: str
    manifest: VersionManifest
    read_piece: Callable[[Piece], bytes | memoryview]

    def fetch(self, into: Path, on_piece: Callable[[], None] = lambda: None) -> None:
        """Saves each piece under its hash, once it has been seen to have that hash."""

        def fetch_one(piece: Piece) -> None:
            data = self.read_piece(piece)
            if xxhash.xxh3_128_hexdigest(data) != piece.hash:
                raise BadWeights(f"{self.where}/{piece.file} is damaged: it does not match the manifest.")
            draft = into / f"{piece.hash}-{randomness.token_hex(4)}"
            draft.write_bytes(data)
            draft.replace(into / piece.hash)
            on_piece()

        in_parallel(fetch_one, self.manifest.pieces, NETWORK_THREADS)


class Patches:
    """One fetched delta, by block."""

    def __init__(self, delta: Delta, pieces: Path) -> None:
        self._where = delta.where
        self._places: dict[int, tuple[Path, int, int]] = {}
        for piece in delta.manifest.pieces:
            path, offset = pieces / piece.hash, 0
            for number, length in piece.patches:
                self._places[number] = path, offset, length
                offset += length

    def apply(self, block: Block, values: Bits) -> tuple[Bits, Bits, Bits] | None:
        """Changes the block's `values`. Returns the places, with what they held and what they now hold."""
        if block.number not in self._places:
            return None
        path, offset, length = self._places[block.number]
        descriptor = os.open(path, os.O_RDONLY)
        try:
            indices, steps = decode_patch(os.pread(descriptor, length, offset), block.nbytes, block.width)
        except DamagedPatch as error:
            name = block.spans[0].name
            raise BadWeights(f"{self._where} is damaged in the patch for tensor {name}: {error}.") from error
        finally:
            os.close(descriptor)
        old = values.take(indices)
        steps += old
        values[indices] = steps
        return indices, old, steps


def patched(base: Tensors, chain: Sequence[Patches]) -> Tensors:
    scratch = Scratch()

    def read(block: Block) -> list[Bits]:
        data = np.concatenate(base.read(block), out=scratch.for_block(block))
        for patches in chain:
            patches.apply(block, data.view(f"<u{block.width}"))
        return block.split(data)

    return replace(base, read=read) if chain else base
