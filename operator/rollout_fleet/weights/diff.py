"""Compares two checkpoints on all cores, and makes the patches from one to the other."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

from rollout_fleet.protocol.dtypes import Bits
from rollout_fleet.weights.blocks import Block, Run, Tensors
from rollout_fleet.weights.delta import encode_patch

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


def diff_tensors(old: Tensors, new: Tensors, runs: Sequence[Run], room: float) -> Diff | None:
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
        return Diff(new.watched(encode).hash(runs), patches) if old.forms == new.forms else None
    except _TooLarge:
        return None
