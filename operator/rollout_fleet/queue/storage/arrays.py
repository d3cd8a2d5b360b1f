"""Turns tensors and NumPy arrays into raw bytes and a short description, and back.

torch is imported only where a tensor is read or made, so a queue of arrays works without it.
"""

import ast
import contextlib
import sys
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.format import descr_to_dtype

Buffer = bytes | bytearray | memoryview


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def describe(array: Any, skip: int = 0) -> str:
    """Returns the dtype and shape, as in `torch.float32 8,1024`, without the first `skip` dimensions."""
    dtype = _dtype_name(array.dtype) if isinstance(array, np.ndarray) else str(array.dtype)
    return f"{dtype} {','.join(map(str, array.shape[skip:]))}"


def to_bytes(array: Any) -> memoryview:
    """Returns the array's bytes. They are not copied if the array is contiguous and in host memory."""
    if isinstance(array, np.ndarray):
        if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"it is a masked, StringDType or object array ({array.dtype}). Use a list")
        if not array.nbytes:
            return memoryview(b"")
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    import torch

    if array.layout != torch.strided or array.is_nested or array.is_quantized or array.is_meta:
        raise TypeError("it is a sparse, quantized, nested or meta tensor. Use plain tensors")
    if not array.numel():
        return memoryview(b"")
    plain = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = plain.as_strided((array.numel(),), (1,))
    return memoryview(flat.view(torch.uint8).numpy())


def from_bytes(description: str, data: bytearray, rows: int | None = None) -> Any:
    """Returns the described array, or `rows` of them stacked. It shares its memory with `data`."""
    dtype, shape = _parse(description)
    shape = shape if rows is None else (rows, *shape)
    if isinstance(dtype, np.dtype):
        return np.ndarray(shape, dtype, data)
    import torch

    return torch.frombuffer(data, dtype=dtype).view(shape) if data else torch.empty(shape, dtype=dtype)


@lru_cache(4096)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    """Returns a name from which the dtype can be made again. Those that other packages add have none."""
    with contextlib.suppress(TypeError, ValueError):
        name = dtype.str if dtype.names is None else ascii(dtype.descr)
        if _parse_dtype(name) == dtype:
            return name
    raise TypeError(f"its dtype, {dtype}, cannot be made again from its name. Use a tensor or another dtype")


def _parse_dtype(name: str) -> np.dtype[Any]:
    return descr_to_dtype(ast.literal_eval(name)) if name.startswith("[") else np.dtype(name)


@lru_cache(4096)
def _parse(description: str) -> tuple[Any, tuple[int, ...]]:
    name, _, sizes = description.rpartition(" ")
    shape = tuple(int(size) for size in sizes.split(",") if size)
    if not name.startswith("torch."):
        dtype = _parse_dtype(name)
        if dtype.hasobject:
            raise ValueError("Stored arrays hold no objects.")
        return dtype, shape
    import torch

    return getattr(torch, name.removeprefix("torch.")), shape
