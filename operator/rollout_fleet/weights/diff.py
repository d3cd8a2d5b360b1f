"""Compares two checkpoints on all cores, and makes the patches from one to the other."""

import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import xxhash

from rollout_fleet.weights.delta import encode_block
from rollout_fleet.weights.manifest import TensorRecord
from rollout_fleet.weights.tensor import ITEM_BYTES, THREADS, RawTensor

MAX_SHARE = 0.5
"""A delta larger than this share of the full checkpoint is given up. That also bounds its memory."""


@dataclass(frozen=True)
class Diff:
    hashes: dict[str, str]
    """Of every new tensor."""
    patches: dict[str, bytes]
    """Of those that changed."""


def diff_tensors(
    old: Mapping[str, RawTensor],
    old_records: Mapping[str, TensorRecord],
    new: Mapping[str, RawTensor],
) -> Diff | None:
    """Returns None if a full checkpoint would do better, or if the two are of different models."""
    if _forms(old) != _forms(new):
        return None
    room, counting = MAX_SHARE * sum(tensor.nbytes for tensor in new.values()), threading.Lock()

    def diff_one(name: str) -> tuple[str, bytes]:
        nonlocal room
        hasher, blocks = xxhash.xxh3_128(), []
        for before, after in zip(old[name].chunks(), new[name].chunks(), strict=True):
            if room < 0:
                break
            hasher.update(after)
            blocks.append(encode_block(before, after, ITEM_BYTES[new[name].dtype]))
            with counting:
                room -= len(blocks[-1])
        return hasher.hexdigest(), b"".join(blocks)

    largest_first = sorted(new, key=lambda name: -new[name].nbytes)
    with ThreadPoolExecutor(THREADS) as pool:
        results = dict(zip(largest_first, pool.map(diff_one, largest_first), strict=True))
    if room < 0:
        return None
    hashes = {name: results[name][0] for name in new}
    return Diff(hashes, {name: results[name][1] for name in new if hashes[name] != old_records[name].hash})


def _forms(tensors: Mapping[str, RawTensor]) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}
