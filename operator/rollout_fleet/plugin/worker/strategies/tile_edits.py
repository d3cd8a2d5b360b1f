"""Finds the edits for the tiles of streamed tensors, and the hashes by which the agent checks them.

No file holds the old values of these tiles, so one rank alone cannot know that its edits are right. The agent
adds up the hashes of all ranks, and only then lets them write.
"""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from rollout_fleet.plugin.worker.proof.live_tiles import LiveTile, hash_on_host
from rollout_fleet.plugin.worker.proof.placement import flat_positions
from rollout_fleet.plugin.worker.strategies.batches import Edit
from rollout_fleet.plugin.worker.strategies.devices import device_of
from rollout_fleet.plugin.worker.strategies.edits import find_differences, within
from rollout_fleet.plugin.worker.streamed import StreamedTensors
from rollout_fleet.protocol.engine import TileHash
from rollout_fleet.tensors.additive_hash import MODULUS, hash_change
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.tensor import is_finite

_MAX_CHANGED_SHARE = 0.1
"""The edits for a larger share of the elements would take nearly as much memory as a host copy."""
_MAX_CHANGES = 2**27
"""The edits for so many elements take about 2 GiB. A reload takes almost none, however large the model is."""
_HASHED_AT_ONCE = 2**13
"""Hashing takes about 60 bytes for each change, so this many fit a core's cache."""


class TileEdits:
    """Finds the edits for all of a rank's tiles. Its attributes are complete only after the last edit."""

    def __init__(self, tiles: Sequence[LiveTile], streamed: StreamedTensors) -> None:
        self._tiles = tiles
        self._streamed = streamed
        self.hashes: list[TileHash] = []
        self.non_finite: str | None = None
        """A tensor in which the edits would leave a NaN or an infinity."""

    @torch.inference_mode()
    def follow_steps(self) -> Iterator[Edit]:
        """Adds a delta's steps to the live values, without writing, and notes what each tile's hash gains.

        It reads only the elements that change, so its time follows the delta's size.
        """
        for own in self._tiles:
            gain = 0
            for run in self._streamed.steps(own):
                indices = np.add(run.indices, run.start, dtype=np.int64)
                edit = _add_steps(own, indices, run.steps)
                gain += _hash_gain(own, indices, edit)
                self._note_if_not_finite(own, edit)
                yield edit
            self.hashes.append(TileHash(own.tensor, own.tile, gain % MODULUS))

    def compare_stream(self, stop: threading.Event) -> Iterator[Edit]:
        """Compares every live element with its streamed value, and notes each streamed tile's hash."""
        budget = min(_MAX_CHANGED_SHARE * sum(own.tile.size for own in self._tiles), _MAX_CHANGES)
        return within(budget, self._compare_bands(stop))

    @torch.inference_mode()
    def _compare_bands(self, stop: threading.Event) -> Iterator[Edit]:
        for own in self._tiles:
            total = 0
            for band in own.bands():
                values = self._streamed.read(band, stop)
                total += hash_on_host(band.tile, values)
                edit = find_differences(band.parameter, band.live, values.to(band.live.device))
                self._note_if_not_finite(own, edit)
                yield edit
            self.hashes.append(TileHash(own.tensor, own.tile, total % MODULUS))

    def _note_if_not_finite(self, own: LiveTile, edit: Edit) -> None:
        if not is_finite(self._streamed.tensor_specs[own.tensor].dtype, edit.new_bits.view(np.uint8)):
            self.non_finite = own.tensor


def _hash_gain(own: LiveTile, indices: Bits, edit: Edit) -> int:
    """Returns what a tile's hash gains from an edit to the elements with these indices in the tile."""
    gain = 0
    for first in range(0, len(indices), _HASHED_AT_ONCE):
        part = slice(first, first + _HASHED_AT_ONCE)
        positions = own.tile.positions(indices[part], own.row_length)
        gain += hash_change(own.row_length, positions, edit.old_bits[part], edit.new_bits[part])
    return gain


def _add_steps(own: LiveTile, indices: Bits, steps: Bits) -> Edit:
    if not own.live.is_contiguous():
        indices = flat_positions(own.live, torch.from_numpy(indices)).numpy()
    old = device_of(own.live.device).read(own.bits, indices).view(steps.dtype)
    return Edit(own.parameter, own.bits, indices, old, old + steps, was_just_read=True)
