"""The tiles of a checkpoint's tensors that a rank's parameters hold bit for bit, and their additive hashes.

Such a tile needs no host copy: a delta's steps can be added to its live values, and its hash is the rank's
part of the tensor's.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from rollout_fleet.plugin.worker.proof.placement import Axis, Placement, as_bits, flat_bits
from rollout_fleet.tensors.additive_hash import MODULUS, column_keys, hash_run, row_keys
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.tiles import Tile

_BAND_ELEMENTS = 2**20
"""So many elements are streamed or hashed at once. Hashing them takes 16 MiB of a serving GPU."""
_MAX_TILES = 1024
"""A placement that falls into more tiles, as one of every other row does, is cheaper to keep a copy of."""


@dataclass(frozen=True)
class LiveTile:
    """One tile of a tensor, in a parameter."""

    parameter: str
    tensor: str
    tile: Tile
    row_length: int
    """The columns of the whole tensor."""
    live: torch.Tensor
    """A view of the parameter whose row-major order is the tile's. Its first axis runs along the rows."""

    @cached_property
    def bits(self) -> torch.Tensor:
        """`flat_bits(live)`, which every delta needs."""
        return flat_bits(self.live)

    def bands(self) -> Iterator["LiveTile"]:
        """Yields the tile in parts of whole rows, so that no work on it takes memory for all of it."""
        rows_per_step = self.tile.rows // len(self.live)
        steps = max(1, _BAND_ELEMENTS // (rows_per_step * self.tile.columns))
        for first in range(0, len(self.live), steps):
            live = self.live[first : first + steps]
            tile = self.tile._replace(
                row=self.tile.row + first * rows_per_step, rows=len(live) * rows_per_step
            )
            if tile.size > _BAND_ELEMENTS and rows_per_step > 1:
                yield from replace(self, tile=tile, live=live[0]).bands()
            else:
                yield replace(self, tile=tile, live=live)

    def hash(self) -> int:
        """Returns the additive hash of the live values, computed on their own device."""
        hash_band = hash_on_host if self.live.is_cpu else hash_on_device
        return sum(hash_band(band.tile, band.live) for band in self.bands()) % MODULUS


def find_live_tiles(placement: Placement, shape: Sequence[int]) -> list[LiveTile] | None:
    """Returns the tiles that a placement copies from a tensor of this shape, if it copies only tiles."""
    row_length = shape[-1] if shape else 1
    axes = _split_at_rows(placement.axes, row_length) if placement.live.numel() else None
    if axes is None:
        return None
    column_axes = _pop_adjoining(axes, stride=1, limit=row_length)
    row_axes = _pop_adjoining(axes, stride=row_length, limit=math.inf) or [Axis(row_length, 1, 1)]
    rows, columns = (math.prod(axis.size for axis in each) for each in (row_axes, column_axes))

    # What is left are the axes that lead from one tile to the next, such as that of a layer's experts.
    are_apart = all(axis.stride % row_length == 0 and axis.stride >= rows * row_length for axis in axes)
    fits_row = placement.offset % row_length + columns <= row_length
    if not (are_apart and fits_row) or math.prod(axis.size for axis in axes) > _MAX_TILES:
        return None

    _, sizes, live_strides = zip(*axes, *row_axes, *column_axes, strict=True)
    live = placement.live.as_strided(sizes, live_strides)
    tiles = []
    for at in itertools.product(*(range(axis.size) for axis in axes)):
        offset = placement.offset + sum(index * axis.stride for index, axis in zip(at, axes, strict=True))
        tile = Tile(*divmod(offset, row_length), rows, columns)
        tiles.append(LiveTile(placement.parameter, placement.tensor, tile, row_length, live[at]))
    return tiles


def to_host(values: torch.Tensor) -> Bits:
    """Returns a tensor's bit patterns as one row of unsigned integers."""
    return as_bits(values).cpu().contiguous().view(-1).numpy().view(f"<u{values.element_size()}")


def hash_on_host(tile: Tile, values: torch.Tensor) -> int:
    return hash_run(tile, 0, to_host(values))


def hash_on_device(tile: Tile, values: torch.Tensor) -> int:
    """Returns what `hash_on_host` does, in int64 arithmetic that wraps around. Only the keys are uploaded."""
    word_bytes = min(2, values.element_size())
    matrix = as_bits(values).contiguous().view(-1).view(torch.int16 if word_bytes == 2 else torch.int8)
    words = matrix.view(tile.rows, -1).long().bitwise_and_(2 ** (8 * word_bytes) - 1)
    first_word = tile.column * values.element_size() // word_bytes
    keys = (row_keys(np.arange(tile.rows) + tile.row), column_keys(np.arange(words.shape[1]) + first_word))
    of_rows, of_columns = (torch.from_numpy(each.view(np.int64)).to(values.device) for each in keys)
    row_sums = words.mul_(words + 1).mul_(of_columns).sum(1)
    return int(row_sums.mul_(of_rows).sum()) % MODULUS


def _split_at_rows(axes: Sequence[Axis], row_length: int) -> list[Axis] | None:
    """Returns the axes, outermost first, with any that runs past the end of a row cut in two there."""
    split = []
    for axis in axes:
        if axis.stride < row_length < axis.stride * axis.size:
            per_row, rest = divmod(row_length, axis.stride)
            if rest or axis.size % per_row:
                return None
            split.append(Axis(row_length, axis.size // per_row, axis.live_stride * per_row))
            axis = axis._replace(size=per_row)
        split.append(axis)
    return sorted(split, reverse=True)


def _pop_adjoining(axes: list[Axis], stride: int, limit: float) -> list[Axis]:
    """Removes and returns the innermost axes that together step by `stride` with no gap, up to `limit`."""
    popped: list[Axis] = []
    while axes and axes[-1].stride == stride < limit:
        popped.insert(0, axes.pop())
        stride *= popped[0].size
    return popped
