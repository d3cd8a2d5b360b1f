"""Encodes one Python value as MessagePack, so that it returns exactly as it went in.

What MessagePack would change or refuse gets an extension type. Nothing is pickled, so reading a queue never
runs code from it.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from msgspec import msgpack

from rollout_fleet.queue.storage import arrays

MAX_DEPTH = 64
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


class _Kind(IntEnum):
    """The codes of the extension types. They are part of the stored format."""

    ARRAY = 1
    SCALAR = 2
    TUPLE = 3
    LONG_INTEGER = 4
    BROKEN_TEXT = 5
    """Text with lone surrogates, which UTF-8 refuses."""
    PAIRS = 6
    """A dict with a key that needs one of these types."""


def encode(value: object) -> bytes:
    """Returns the value's bytes, or raises TypeError or ValueError with a phrase that says what is wrong."""
    try:
        return msgpack.encode(_prepare(value, 0, _PLAIN))
    except (OverflowError, UnicodeEncodeError):
        # Huge integers and broken text are rare, so only this second pass looks for them.
        return msgpack.encode(_prepare(value, 0, _PLAIN - {int, str}))


def decode(data: arrays.Buffer) -> Any:
    return _DECODER.decode(data)


def _prepare(value: Any, depth: int, plain: frozenset[type]) -> object:
    """Returns the value in types that MessagePack keeps. The types in `plain` are passed on unchecked."""
    kind = type(value)
    if kind in plain:
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        raise TypeError(f"it holds a named tuple, {kind.__name__}, whose names would be lost. Use _asdict()")
    if isinstance(value, Mapping) and hasattr(value, "batch_size"):
        raise TypeError(f"it holds a {kind.__name__}. Use to_dict(), or make each of its keys a field")
    if isinstance(value, list | tuple):
        is_flat = plain.issuperset(map(type, value))
        items = list(value) if is_flat else [_prepare(item, depth + 1, plain) for item in value]
        return items if isinstance(value, list) else msgpack.Ext(_Kind.TUPLE.value, msgpack.encode(items))
    if isinstance(value, Mapping):
        pairs = [(_prepare(key, depth + 1, plain), _prepare(value[key], depth + 1, plain)) for key in value]
        has_plain_keys = plain.issuperset(map(type, value))
        return dict(pairs) if has_plain_keys else msgpack.Ext(_Kind.PAIRS.value, msgpack.encode(pairs))
    if isinstance(value, np.generic):
        return _pack_array(_Kind.SCALAR, np.asarray(value))
    if arrays.is_array(value):
        return _pack_array(_Kind.ARRAY, value)
    if kind is int:
        is_short = -(2**63) <= value < 2**64
        return value if is_short else msgpack.Ext(_Kind.LONG_INTEGER.value, hex(value).encode())
    if kind is str:
        return msgpack.Ext(_Kind.BROKEN_TEXT.value, value.encode(errors="surrogatepass"))
    raise TypeError(
        f"it holds a {kind.__name__}. Use tensors, arrays, numbers, text, bytes, None, lists or dicts"
    )


def _pack_array(kind: _Kind, array: object) -> msgpack.Ext:
    data = arrays.to_bytes(array)
    return msgpack.Ext(kind.value, msgpack.encode((arrays.describe(array), data)))


def _unpack(code: int, data: memoryview) -> object:
    match _Kind(code):
        case _Kind.TUPLE:
            return tuple(decode(data))
        case _Kind.PAIRS:
            return dict(decode(data))
        case _Kind.LONG_INTEGER:
            return int(bytes(data), 16)
        case _Kind.BROKEN_TEXT:
            return bytes(data).decode(errors="surrogatepass")
        case kind:
            array = arrays.from_bytes(*msgpack.decode(data, type=tuple[str, bytearray]))
            return array[()] if kind is _Kind.SCALAR else array


_DECODER = msgpack.Decoder(ext_hook=_unpack)
