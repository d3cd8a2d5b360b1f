"""The dtypes of tensors. Every part of the fleet calls a dtype by its name in safetensors."""

from typing import Any

from numpy.typing import NDArray

Bits = NDArray[Any]
"""An array of bytes, or of bit patterns held as unsigned integers that are as wide as their dtype."""

ITEM_BYTES = {
    **dict.fromkeys(("BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"), 1),
    **dict.fromkeys(("U16", "I16", "F16", "BF16"), 2),
    **dict.fromkeys(("U32", "I32", "F32"), 4),
    **dict.fromkeys(("U64", "I64", "F64", "C64"), 8),
    **dict.fromkeys(("F4", "F6_E2M3", "F6_E3M2"), 1),
}
"""The width of each dtype. One that is narrower than a byte is handled as the bytes it is packed into."""
PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
"""The bits in one element of each dtype that is narrower than a byte."""

TORCH_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_BY_TORCH_NAME = {f"torch.{torch_name}": name for name, torch_name in TORCH_NAMES.items()}


def dtype_name(torch_dtype: object) -> str | None:
    """Returns the safetensors name of a torch dtype, or None if it has none."""
    return _BY_TORCH_NAME.get(str(torch_dtype))
