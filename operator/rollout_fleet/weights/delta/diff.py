"""Compares two versions of a model on all cores, and makes the patches from one to the other."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.delta.codec import encode_patch
from rollout_fleet.weights.format.blocks import Block, BlockRange, Tensors


@dataclass(frozen=True)
class Diff:
    """The changes from one version to another."""

    hashes: dict[str, str]
    """The hash of each new tensor."""
    patches: dict[int, bytes]
    """The patch for each block that changed, by the block's number."""


class _TooLarge(Exception):
    """Stops all threads once the patches have passed their limit."""


def diff_tensors(old: Tensors, new: Tensors, ranges: Sequence[BlockRange], max_bytes: float) -> Diff | None:
    """Returns the changes in these ranges, or None if they pass `max_bytes` or the two models differ."""
    if old.tensor_specs != new.tensor_specs:
        return None
    patches: dict[int, bytes] = {}
    nbytes = 0
    lock = threading.Lock()

    def encode(block: Block, parts: list[Bits]) -> None:
        nonlocal nbytes
        if patch := encode_patch(old.read(block), parts, block.width):
            patches[block.number] = patch
        with lock:
            nbytes += len(patch)
        if nbytes > max_bytes:
            raise _TooLarge

    try:
        return Diff(new.watched(encode).hash(ranges), patches)
    except _TooLarge:
        return None
