"""A tensor as raw bytes. numpy has no bfloat16 or FP8, so values are only ever read as unsigned integers."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
}
"""By safetensors' name for the dtype."""

# A value is NaN or infinite exactly when all of these bits are set.
_NON_FINITE_BITS = {
    "F64": 0x7FF0 << 48,
    "F32": 0x7F80 << 16,
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F8_E5M2": 0x7C,
    "F8_E4M3": 0x7F,
    "F8_E8M0": 0xFF,
}

CHUNK_BYTES = 2**20
"""Stays in the CPU's cache while it is hashed, checked and written. It is also the delta format's block."""
THREADS = min(32, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@dataclass(frozen=True)
class RawTensor:
    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterator[memoryview]]
    """Yields the little-endian bytes in pieces of `CHUNK_BYTES`, and then the rest."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def is_floating(self) -> bool:
        return self.dtype in _NON_FINITE_BITS

    def hash(self) -> str:
        hasher = xxhash.xxh3_128()
        for chunk in self.chunks():
            hasher.update(chunk)
        return hasher.hexdigest()

    @classmethod
    def from_buffer(cls, dtype: str, shape: tuple[int, ...], data: memoryview) -> "RawTensor":
        def chunks() -> Iterator[memoryview]:
            for start in range(0, len(data), CHUNK_BYTES):
                yield data[start : start + CHUNK_BYTES]

        return cls(dtype, shape, chunks)


def is_finite(dtype: str, chunk: memoryview) -> bool:
    bits = _NON_FINITE_BITS.get(dtype)
    if bits is None:
        return True
    values = np.frombuffer(chunk, dtype=f"<u{ITEM_BYTES[dtype]}")
    return bool((values & bits).max(initial=0) != bits)
