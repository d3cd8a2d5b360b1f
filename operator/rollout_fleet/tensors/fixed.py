"""Tensors that the engine uses but no swap writes, such as FP8 KV scales. No version may change one."""

import hashlib

from rollout_fleet.tensors.dtypes import Bits


def checksum(dtype: str, data: Bits) -> str:
    """The stock vLLM image lacks xxhash, so this is not the hash that a manifest has."""
    return f"{dtype}:{hashlib.sha256(data.data).hexdigest()}"


def explain_change(name: str) -> str:
    return (
        f"{name} differs from spec.model's, and the engine reads it only when it starts, as it does FP8 KV "
        "scales and a draft model's weights. Leave it out or unchanged, or run the engine without using it"
    )
