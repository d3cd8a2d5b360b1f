"""Converts a batch's columns to a TensorDict."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout_fleet.queue.storage import arrays, columns

if TYPE_CHECKING:
    from tensordict import TensorDict


def to_tensordict(fields: Mapping[str, Any], rows: int) -> "TensorDict":
    """Returns numbers as tensors, ragged tensors as jagged ones, and the rest as non-tensor data."""
    try:
        from tensordict import TensorDict
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_tensordict() needs TensorDict: pip install tensordict") from error
    return TensorDict({field: _convert(column) for field, column in fields.items()}, batch_size=[rows])


def _convert(column: Any) -> Any:
    import torch
    from tensordict import NonTensorData, NonTensorStack

    column = _as_tensor(column)
    if arrays.is_tensor(column):
        return column
    if not len(column):
        return torch.empty(0)
    items = [_as_tensor(item) for item in column]
    if columns.is_jagged(items):
        return torch.nested.as_nested_tensor(items, layout=torch.jagged)
    if all(_is_scalar_tensor(item) and item.dtype == items[0].dtype for item in items):
        return torch.stack(items)
    numbers = [item.item() if _is_scalar_tensor(item) else item for item in items]
    if (dtype := _exact_dtype(numbers)) is not None:
        return torch.tensor(numbers, dtype=dtype)
    return NonTensorStack(*(NonTensorData(item) for item in column))


def _is_scalar_tensor(value: Any) -> bool:
    return arrays.is_tensor(value) and not value.ndim


def _exact_dtype(items: list[Any]) -> Any:
    """Returns a dtype that holds all the items unchanged, or None if there is none."""
    import torch

    kinds = set(map(type, items))
    if not kinds <= {bool, int, float, complex}:
        return None
    integers = [item for item in items if type(item) is int]
    if kinds == {bool}:
        return torch.bool
    if kinds <= {bool, int}:
        return torch.int64 if all(-(2**63) <= item < 2**63 for item in integers) else None
    if any(abs(item) > 2**53 for item in integers):
        return None
    return torch.complex128 if complex in kinds else torch.float64


def _as_tensor(value: Any) -> Any:
    import torch

    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc" and value.dtype.isnative:
        return torch.from_numpy(np.asarray(value))
    return value
