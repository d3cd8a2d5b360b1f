"""Turns a column, which is one field's values for many rows, into bytes for each row and back.

Each row has an encoding that says how to read its bytes. It is empty for MessagePack, and otherwise a letter
followed by an array's description. The letter says what kind of column the array came in, so that the column
returns as it went in.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from rollout_fleet.queue.storage import arrays, values

MAX_VALUE_BYTES = 256 * 2**20

_DENSE = "D"
_LISTED = "L"
_JAGGED = "J"
_STRIDED = "S"


class Encoded(NamedTuple):
    """A column as bytes. `data` has the rows' bytes end to end, and each list has an item for each row."""

    data: memoryview
    sizes: list[int]
    encodings: list[str]
    lengths: list[int]
    """What a sampler sees as the length of each value."""


def encode(field: str, column: Any) -> Encoded:
    """Returns the column as bytes, or raises TypeError or ValueError with the field's name."""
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
        letter = _JAGGED if str(column.layout) == "torch.jagged" else _STRIDED
        column = column.unbind()
    elif arrays.is_array(column) and column.ndim and column.dtype != object:
        return _encode_dense(column)
    elif hasattr(column, "tolist"):  # an object array, or what a TensorDict keeps other values in
        column = column.tolist()
    if not isinstance(column, list | tuple | range):
        raise TypeError(f"give a list or a tensor with an item for each row, not a {type(column).__name__}")

    parts: list[arrays.Buffer] = []
    encodings, lengths = [], []
    value: Any
    for value in column:
        if arrays.is_array(value):
            parts.append(arrays.to_bytes(value))
            encodings.append(letter + arrays.describe(value))
            lengths.append(min(value.shape[0], MAX_VALUE_BYTES) if value.ndim else 1)
        else:
            parts.append(values.encode(value))
            encodings.append("")
            lengths.append(len(value) if isinstance(value, str | bytes | list | tuple) else 1)
    return Encoded(memoryview(b"".join(parts)), list(map(len, parts)), encodings, lengths)


def _encode_dense(column: Any) -> Encoded:
    data = arrays.to_bytes(column)
    rows = len(column)
    size = len(data) // max(rows, 1)
    encoding = _DENSE + arrays.describe(column, skip=1)
    length = min(column.shape[1], MAX_VALUE_BYTES) if column.ndim > 1 else 1
    return Encoded(data, [size] * rows, [encoding] * rows, [length] * rows)


def decode(data: bytearray, sizes: Sequence[int], encodings: Sequence[str]) -> Any:
    """Returns the column whose rows' bytes are end to end in `data`. Unlike rows come as a list."""
    distinct = set(encodings)
    if len(distinct) == 1 and encodings[0].startswith(_DENSE):
        return arrays.from_bytes(encodings[0][1:], data, len(encodings))
    view = memoryview(data)
    spans = pairwise(accumulate(sizes, initial=0))
    items = [
        arrays.from_bytes(encoding[1:], data[start:end]) if encoding else values.decode(view[start:end])
        for encoding, (start, end) in zip(encodings, spans, strict=True)
    ]
    letters = {encoding[:1] for encoding in distinct}
    if letters == {_JAGGED} and is_jagged(items):
        import torch

        return torch.nested.as_nested_tensor(items, layout=torch.jagged)
    if letters == {_STRIDED} and len({(item.dtype, item.ndim) for item in items}) == 1:
        import torch

        return torch.nested.as_nested_tensor(items)
    return items


def is_jagged(items: Sequence[Any]) -> bool:
    """Returns whether the items are tensors that differ in nothing but their first dimension."""
    are_tensors = all(arrays.is_tensor(item) and item.ndim for item in items)
    return are_tensors and len({(item.dtype, item.shape[1:]) for item in items}) == 1
