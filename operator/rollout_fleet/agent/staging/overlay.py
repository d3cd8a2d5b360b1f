"""Writes an overlay, which is how deltas are applied to a host copy that the engine may still need."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.host_copy import INDEX_DTYPE, Changes, HostCopy, Stretch
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.delta.patches import Patches
from rollout_fleet.weights.format.blocks import Block, Scratch, Tensors
from rollout_fleet.weights.format.tensor_file import write_at

_ALIGNMENT = 8
"""Each stretch begins at a multiple of the widest dtype."""


class OverlayTooLarge(Exception):
    """The overlay has passed its limit, so a full copy would take little more memory."""


def write_overlay(
    path: Path,
    parent: HostCopy,
    chain: Sequence[Patches],
    max_bytes: float,
    inspect: Callable[[Block, Bits, list[Bits]], None],
) -> tuple[tuple[Stretch, ...], dict[str, str]]:
    """Writes what a chain of deltas changes in `parent`. Returns its stretches and every tensor's new hash.

    `inspect` is given each block, the new values of its changed elements, and all its bytes.
    """
    scratch = Scratch()

    def read_patched(block: Block) -> list[Bits]:
        data = parent.read(block.offset, block.offset + block.nbytes, into=scratch.for_block(block))
        changes = _apply_chain(chain, block, data.view(f"<u{block.width}"))
        if len(changes.indices):
            overlay.append(block, changes)
        parts = block.split(data)
        inspect(block, changes.new, parts)
        return parts

    with path.open("wb", buffering=0) as file:
        overlay = _OverlayFile(file.fileno(), max_bytes)
        hashes = Tensors(tensor_specs_of(parent), read_patched).hash()
    return tuple(sorted(overlay.stretches, key=lambda stretch: stretch.start)), hashes


def tensor_specs_of(copy: HostCopy) -> dict[str, TensorSpec]:
    return {name: TensorSpec(extent.dtype, extent.shape) for name, extent in copy.record.tensors.items()}


class _OverlayFile:
    """An open overlay, to which several threads append at once."""

    def __init__(self, descriptor: int, max_bytes: float) -> None:
        self.stretches: list[Stretch] = []
        self._descriptor = descriptor
        self._max_bytes = max_bytes
        self._size = 0
        self._lock = threading.Lock()

    def append(self, block: Block, changes: Changes) -> None:
        data = b"".join((changes.old.data, changes.new.data, changes.indices.astype(INDEX_DTYPE).data))
        with self._lock:
            padding = -self._size % _ALIGNMENT
            offset = self._size + padding
            self._size = offset + len(data)
            self.stretches.append(Stretch(block.offset, block.width, offset, len(changes.indices)))
        if self._size > self._max_bytes:
            raise OverlayTooLarge
        write_at(self._descriptor, [memoryview(data)], offset)


def _apply_chain(chain: Sequence[Patches], block: Block, values: Bits) -> Changes:
    """Patches a block's `values` in place, and returns what the chain as a whole has changed."""
    if len(chain) == 1:  # One patch says what it changes, which saves a copy and a comparison.
        nothing = Changes(np.empty(0, np.intp), values[:0], values[:0])
        return chain[0].apply(block, values) or nothing
    before = values.copy()
    for patches in chain:
        patches.apply(block, values)
    indices = (before != values).nonzero()[0]
    return Changes(indices, before.take(indices), values.take(indices))
