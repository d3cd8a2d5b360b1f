"""A field's values for many rows, to bytes for each row and back.

A row's form says how to read its bytes: nothing for MessagePack, or else a letter and an array's description.
The letter remembers what the column was, so that it returns as it went in.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from rollout_fleet.queue.storage import arrays, values

MAX_VALUE_BYTES = 256 * 2**20
_DENSE, _LISTED, _JAGGED, _STRIDED = "DLJS"


class Encoded(NamedTuple):
    """`data` has the rows' bytes end to end, and each list has an item for each row."""

    data: memoryview
    sizes: list[int]
    tensor_specs: list[str]
    lengths: list[int]


def encode(field: str, column: Any) -> Encoded:
    try:
        encoded = _encode(column)
        if (largest := max(encoded.sizes, default=0)) > MAX_VALUE_BYTES:
            raise ValueError(f"a value has {largest} bytes, and the limit is {MAX_VALUE_BYTES}")
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"Field {field!r} cannot be stored: {error}.") from None
    return encoded


def _encode(column: Any) -> Encoded:
    letter = _LISTED
    if arrays.is_tensor(column) and column.is_nested:
        letter, column = _JAGGED if str(column.layout) == "torch.jagged" else _STRIDED, column.unbind()
    elif arrays.is_array(column) and column.ndim and column.dtype != object:
        return _encode_dense(column)
    elif hasattr(column, "tolist"):  # an object array, or what a TensorDict keeps other values in
        column = column.tolist()
    if not isinstance(column, list | tuple | range):
        raise TypeError(f"give a list or a tensor with an item for each row, not a {type(column).__name__}")

    parts: list[arrays.Buffer] = []
    tensor_specs, lengths = [], []
    value: Any
    for value in column:
        if arrays.is_array(value):
            parts.append(arrays.to_bytes(value))
            tensor_specs.append(letter + arrays.describe(value))
            lengths.append(min(value.shape[0], MAX_VALUE_BYTES) if value.ndim else 1)
        else:
            parts.append(values.encode(value))
            tensor_specs.append("")
            lengths.append(len(value) if isinstance(value, str | bytes | list | tuple) else 1)
    return Encoded(memoryview(b"".join(parts)), list(map(len, parts)), tensor_specs, lengths)


def _encode_dense(column: Any) -> Encoded:
    data, rows = arrays.to_bytes(column), len(column)
    size = len(data) // max(rows, 1)
    return Encoded(
        data,
        [size] * rows,
        [_DENSE + arrays.describe(column, skip=1)] * rows,
        [min(column.shape[1], MAX_VALUE_BYTES) if column.ndim > 1 else 1] * rows,
    )


def decode(data: bytearray, sizes: Sequence[int], tensor_specs: Sequence[str]) -> Any:
    """`data` has the rows' bytes end to end. Rows that do not fit into one tensor come as a list."""
    kinds = set(tensor_specs)
    if len(kinds) == 1 and tensor_specs[0].startswith(_DENSE):
        return arrays.from_bytes(tensor_specs[0][1:], data, len(tensor_specs))
    view = memoryview(data)
    items = [
        arrays.from_bytes(form[1:], data[start:end]) if form else values.decode(view[start:end])
        for form, (start, end) in zip(tensor_specs, pairwise(accumulate(sizes, initial=0)), strict=True)
    ]
    letters = {form[:1] for form in kinds}
    if letters == {_JAGGED} and is_jagged(items):
        import torch

        return torch.nested.as_nested_tensor(items, layout=torch.jagged)
    if letters == {_STRIDED} and len({(item.dtype, item.ndim) for item in items}) == 1:
        import torch

        return torch.nested.as_nested_tensor(items)
    return items


def is_jagged(items: Sequence[Any]) -> bool:
    """Whether they are tensors that differ in nothing but their first dimension."""
    are_tensors = all(arrays.is_tensor(item) and item.ndim for item in items)
    return are_tensors and len({(item.dtype, item.shape[1:]) for item in items}) == 1
