"""Decides which of a version's tensors are streamed, and divides a delta's steps among their tiles."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rollout_fleet.protocol.engine import Tiling
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.host_copy import INDEX_DTYPE
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.tensors.tiles import Tile
from rollout_fleet.weights.checkpoint import Checkpoint
from rollout_fleet.weights.format.blocks import Block, Span

Tiles = Mapping[str, Sequence[Tile]]
"""The distinct tiles in which the engine's ranks hold each streamed tensor."""


class SpanSteps(NamedTuple):
    """The steps in one span of a block, with rising indices that count from the span's start."""

    span: Span
    indices: Bits
    steps: Bits


class TileRun(NamedTuple):
    """The steps in one tile, with rising indices that count from its element `start`."""

    tile: Tile
    start: int
    indices: Bits
    steps: Bits


def find_streamed(checkpoint: Checkpoint, tilings: Mapping[str, Tiling]) -> Tiles:
    """Returns the tiles of the tensors that need no copy: those which the ranks hold whole, just as stored.

    Only a published version is streamed, since any other folder may be changed or removed once it is loaded.
    """
    streamed = {}
    for name, spec in checkpoint.start.tensor_specs.items() if checkpoint.is_additive else ():
        tiling = tilings.get(name)
        if tiling and (tiling.dtype, tiling.shape) == (spec.dtype, spec.shape):
            tiles = sorted(map(Tile._make, tiling.tiles))
            # Tiles that overlap and leave a gap of the same size are left for the hash to find.
            if sum(tile.size for tile in tiles) == Tile.whole(spec).size:
                streamed[name] = tiles
    return streamed


def split_by_span(block: Block, indices: Bits, steps: Bits) -> list[SpanSteps]:
    firsts = block.first_indices
    bounds = [*indices.searchsorted(firsts).tolist(), len(indices)]
    return [
        SpanSteps(span, indices[low:high] - first, steps[low:high])
        for span, first, low, high in zip(block.spans, firsts, bounds, bounds[1:], strict=False)
    ]


def split_by_tile(found: SpanSteps, spec: TensorSpec, tiles: Sequence[Tile]) -> Iterator[TileRun]:
    """Yields the steps of each tile that has any in the span."""
    row_length = Tile.whole(spec).columns
    first, end = found.span.start // spec.width, found.span.end // spec.width
    for tile in tiles:
        start = tile.count_before(first, row_length)
        if start == tile.count_before(end, row_length):
            continue
        # Both bounds count from the span's start, as the indices do.
        top, bottom = (row * row_length - first for row in (tile.row, tile.row + tile.rows))
        low, high = found.indices.searchsorted([top, bottom])
        indices, steps = found.indices[low:high], found.steps[low:high]
        # Less `origin`, the indices count from the tile's element `start`.
        if tile.columns == row_length:
            origin = top + start
        else:
            rows, columns = np.divmod(indices - top, row_length)
            columns -= tile.column
            is_inside = (columns >= 0) & (columns < tile.columns)
            indices, steps, origin = (rows * tile.columns + columns)[is_inside], steps[is_inside], start
        if len(indices):
            # They fit, since a span is small. Subtracting straight into `narrow` saves a 64-bit copy.
            narrow = np.empty(len(indices), INDEX_DTYPE)
            yield TileRun(tile, start, np.subtract(indices, origin, out=narrow, casting="unsafe"), steps)
