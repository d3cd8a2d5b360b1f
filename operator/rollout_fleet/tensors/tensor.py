"""A tensor as raw bytes. numpy has no bfloat16 or FP8, so values are only ever read as unsigned integers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from rollout_fleet.tensors.dtypes import ITEM_BYTES, PACKED_BITS, Bits

CASTABLE = ("F64", "F32", "F16", "BF16")
"""The dtypes that hold plain values. The narrower ones mean nothing without their scales."""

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
_ONLY_NAN = dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 0x80)


class TensorSpec(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * PACKED_BITS.get(self.dtype, 8 * self.width) // 8

    @property
    def is_floating(self) -> bool:
        return self.dtype in _NON_FINITE_BITS or self.dtype in _ONLY_NAN


@dataclass(frozen=True)
class RawTensor:
    spec: TensorSpec
    read: Callable[[int, int], Bits]
    """Gives the little-endian bytes from one offset to another."""

    @classmethod
    def from_array(cls, spec: TensorSpec, data: Bits) -> "RawTensor":
        return cls(spec, lambda start, end: data[start:end])


def bare_tensor_specs(records: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(record.dtype, record.shape) for name, record in records.items()}


def is_finite(dtype: str, data: Bits) -> bool:
    if dtype in _ONLY_NAN:
        return not (data == _ONLY_NAN[dtype]).any()
    bits = _NON_FINITE_BITS.get(dtype)
    return bits is None or bool((data.view(f"<u{ITEM_BYTES[dtype]}") & bits).max(initial=0) != bits)
