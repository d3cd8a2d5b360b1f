"""Fixed tensors, such as FP8 KV scales, which the engine reads when it starts and no swap writes.

A version that changed one would be served with the old values, so the agent and the plugin both refuse it.
"""

import hashlib

from rollout_fleet.tensors.dtypes import Bits


def checksum(dtype: str, data: Bits) -> str:
    """Returns a fixed tensor's checksum. It is not a manifest's hash, since vLLM's image lacks xxhash."""
    return f"{dtype}:{hashlib.sha256(data.data).hexdigest()}"


def explain_change(name: str) -> str:
    """Returns why a version that changes this tensor is refused, and what to do about it."""
    return (
        f"{name} differs from spec.model's, and the engine reads it only when it starts, as it does FP8 KV "
        "scales and a draft model's weights. Leave it out or unchanged, or run the engine without using it"
    )
