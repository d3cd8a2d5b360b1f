"""Applies deltas to a host copy without changing it: the result is an overlay."""

import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.host_copy import INDEX_DTYPE, HostCopy, Stretch
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.delta.patches import Patches
from rollout_fleet.weights.format.blocks import Block, Scratch, Tensors
from rollout_fleet.weights.format.tensor_file import write_at


class OverlayTooLarge(Exception):
    """A full copy would take little more room."""


def write_overlay(
    path: Path,
    parent: HostCopy,
    chain: Sequence[Patches],
    room: float,
    inspect: Callable[[Block, Bits, list[Bits]], None],
) -> tuple[tuple[Stretch, ...], dict[str, str]]:
    """Returns the hash of every tensor of the result. `inspect` sees each block's new values and parts."""
    scratch, stretches, filled, placing = Scratch(), [], 0, threading.Lock()

    def read(block: Block) -> list[Bits]:
        data = parent.read(block.offset, block.offset + block.nbytes, scratch.for_block(block))
        indices, old, new = _apply(chain, block, data.view(f"<u{block.width}"))
        if len(indices):
            append(block, len(indices), b"".join((old.data, new.data, indices.astype(INDEX_DTYPE).data)))
        inspect(block, new, parts := block.split(data))
        return parts

    def append(block: Block, count: int, changes: bytes) -> None:
        nonlocal filled
        with placing:
            offset = filled + -filled % 8
            filled = offset + len(changes)
            stretches.append(Stretch(block.offset, block.width, offset, count))
        if filled > room:
            raise OverlayTooLarge
        write_at(file.fileno(), [memoryview(changes)], offset)

    with path.open("wb", buffering=0) as file:
        hashes = Tensors(tensor_specs_of(parent), read).hash()
    return tuple(sorted(stretches, key=lambda stretch: stretch.start)), hashes


def tensor_specs_of(copy: HostCopy) -> dict[str, TensorSpec]:
    return {name: TensorSpec(extent.dtype, extent.shape) for name, extent in copy.record.tensors.items()}


def _apply(chain: Sequence[Patches], block: Block, values: Bits) -> tuple[Bits, Bits, Bits]:
    if len(chain) == 1:
        return chain[0].apply(block, values) or (np.empty(0, np.intp), values[:0], values[:0])
    before = values.copy()
    for patches in chain:
        patches.apply(block, values)
    indices = (before != values).nonzero()[0]
    return indices, before.take(indices), values.take(indices)
