"""A tensor as raw bytes. numpy has no bfloat16 or FP8, so values are read only as unsigned integers."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import msgspec

from rollout_fleet.tensors.dtypes import ITEM_BYTES, PACKED_BITS, Bits

CASTABLE = ("F64", "F32", "F16", "BF16")
"""The dtypes that may be cast to one another. A narrower one means nothing without its scales."""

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
# These dtypes have no infinity, and only this one bit pattern for NaN.
_ONLY_NAN = dict.fromkeys(("F8_E4M3FNUZ", "F8_E5M2FNUZ"), 0x80)


class TensorSpec(msgspec.Struct, frozen=True):
    """A tensor's dtype and shape."""

    dtype: str
    shape: tuple[int, ...]

    @property
    def width(self) -> int:
        """The bytes in one element."""
        return ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        element_bits = PACKED_BITS.get(self.dtype, 8 * self.width)
        return math.prod(self.shape) * element_bits // 8

    @property
    def is_floating(self) -> bool:
        return self.dtype in _NON_FINITE_BITS or self.dtype in _ONLY_NAN


@dataclass(frozen=True)
class RawTensor:
    """A tensor whose bytes are read only when they are asked for."""

    spec: TensorSpec
    read: Callable[[int, int], Bits]
    """Returns the little-endian bytes from one offset to another."""

    @classmethod
    def from_array(cls, spec: TensorSpec, data: Bits) -> "RawTensor":
        return cls(spec, lambda start, end: data[start:end])


def bare_tensor_specs(records: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
    """Returns only the dtype and shape of each record, so that they compare equal to plain specs."""
    return {name: TensorSpec(record.dtype, record.shape) for name, record in records.items()}


def is_finite(dtype: str, data: Bits) -> bool:
    """Returns whether these bytes, read as `dtype`, hold no NaN and no infinity."""
    if dtype in _ONLY_NAN:
        return not (data == _ONLY_NAN[dtype]).any()
    mask = _NON_FINITE_BITS.get(dtype)
    if mask is None:
        return True
    masked = data.view(f"<u{ITEM_BYTES[dtype]}") & mask
    return bool(masked.max(initial=0) != mask)
