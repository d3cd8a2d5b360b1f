"""Converts CUDA IPC handles to and from JSON.

A handle holds bytes and a few of torch's classes and dtypes. vLLM's own client pickles those, but loading a
pickle runs code, so here they are looked up by name in a short list.
"""

import base64
from collections.abc import Mapping
from functools import cache
from operator import attrgetter
from typing import Any

_BYTES = "$bytes"
_TORCH = "$torch"
_CLASSES = ("Tensor", "nn.Parameter", "storage.TypedStorage", "storage.UntypedStorage")


def to_json(value: Any) -> Any:
    """Returns the value in JSON's types. Raises TypeError if it holds something that no handle does."""
    if isinstance(value, Mapping):
        return {key: to_json(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [to_json(each) for each in value]
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    if value is None or isinstance(value, str | int | float):
        return value
    for name, known in _torch_values().items():
        if value is known:
            return {_TORCH: name}
    raise TypeError(f"A transfer's arguments cannot hold a {type(value).__name__}.")


def from_json(value: Any) -> Any:
    """Returns the value that `to_json` converted. Raises ValueError for anything that it does not write."""
    try:
        return _decode(value)
    except (KeyError, TypeError, RecursionError) as error:
        raise ValueError(f"A transfer's arguments are malformed: {error!r:.200}.") from error


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(each) for each in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {_BYTES}:
        return base64.b64decode(value[_BYTES], validate=True)
    if value.keys() == {_TORCH}:
        return _torch_values()[value[_TORCH]]
    if any(key.endswith("_pickled") and each is not None for key, each in value.items()):
        raise ValueError("Pickled arguments are never loaded. Send them through run.direct_transfer().")
    return {key: _decode(each) for key, each in value.items()}


@cache
def _torch_values() -> dict[str, object]:
    """Returns, by name, every torch object that a handle may hold."""
    import torch

    dtypes = {name: each for name, each in vars(torch).items() if isinstance(each, torch.dtype)}
    return dtypes | {name: attrgetter(name)(torch) for name in _CLASSES}
