"""Compares two checkpoints on all cores, and makes the patches from one to the other."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.weights.delta.codec import encode_patch
from rollout_fleet.weights.format.blocks import Block, BlockRange, Tensors

MAX_SHARE = 0.4
"""A delta larger than this share of the full checkpoint is given up. That also bounds its memory."""


@dataclass(frozen=True)
class Diff:
    hashes: dict[str, str]
    """Of the new tensors."""
    patches: dict[int, bytes]
    """By the number of each block that changed."""


class _TooLarge(Exception):
    pass


def diff_tensors(old: Tensors, new: Tensors, ranges: Sequence[BlockRange], room: float) -> Diff | None:
    """Returns None if the patches take more than `room` bytes, or if the two are of different models."""
    patches, counting = {}, threading.Lock()

    def encode(block: Block, parts: list[Bits]) -> None:
        nonlocal room
        if patch := encode_patch(old.read(block), parts, block.width):
            patches[block.number] = patch
        with counting:
            room -= len(patch)
        if room < 0:
            raise _TooLarge

    try:
        return (
            Diff(new.watched(encode).hash(ranges), patches) if old.tensor_specs == new.tensor_specs else None
        )
    except _TooLarge:
        return None
