"""Checks what a user gives a queue, before any of it reaches the ledger."""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.queue.messages import Key, Settings, Stamp, Write
from rollout_fleet.queue.storage import columns
from rollout_fleet.queue.storage.stores import FolderStore, Store
from rollout_fleet.runtime import randomness

MAX_NAME_LENGTH = 512
MAX_FIELDS = 1024
MAX_CALL_ROWS = 1_000_000
_LARGEST = 2**62

Version = int | WeightVersion


def name(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, but it is {value!r:.80}.")
    if (
        not 0 < len(value) <= MAX_NAME_LENGTH
        or "\0" in value
        or value.encode(errors="replace").decode() != value
    ):
        raise ValueError(
            f"{what} must have 1 to {MAX_NAME_LENGTH} characters and no NUL, but it is {value!r:.80}."
        )
    return str(value)


def names(what: str, values: str | Iterable[str]) -> list[str]:
    listed = [name(what, each) for each in ([values] if isinstance(values, str) else values)]
    if len(listed) > MAX_FIELDS:
        raise ValueError(f"A call may name {MAX_FIELDS} fields or tasks, and this one names {len(listed)}.")
    return list(dict.fromkeys(listed))


def count(what: str, value: Any, least: int = 1, most: int = _LARGEST) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, but it is {value!r:.80}.")
    if not least <= (number := operator.index(value)) <= most:
        raise ValueError(f"{what} must be from {least} to {most}, but it is {number}.")
    return number


def seconds(what: str, value: float | None) -> float:
    """None is no limit."""
    if value is not None and not value >= 0:
        raise ValueError(f"{what} must be 0 or more, or None, but it is {value}.")
    return math.inf if value is None else value


def lease_seconds(value: float) -> float:
    if not 0 < value < 1e9:
        raise ValueError(f"lease_seconds must be above 0, and finite, but it is {value}.")
    return float(value)


def stamp(version: Version) -> Stamp:
    if isinstance(version, WeightVersion):
        return count("An epoch", version.epoch, 0), count("A version", version.version, 0)
    return None, count("A version", version, 0)


def build_settings(
    payloads: Store | None,
    max_rows: int | None,
    max_bytes: int | None,
    free_after: str | Iterable[str] | None,
) -> Settings:
    if payloads is not None and (isinstance(payloads, type) or not hasattr(payloads, "chunk_bytes")):
        raise TypeError(f"payloads must be a TransferQueueStore() or None, but it is {payloads!r:.80}.")
    return Settings(
        payloads.kind if payloads else FolderStore.kind,
        None if max_rows is None else count("max_rows", max_rows),
        None if max_bytes is None else count("max_bytes", max_bytes),
        None if free_after is None else sorted(names("A task's name", free_after)),
    )


def encode_fields(fields: Mapping[str, Any]) -> tuple[dict[str, columns.Encoded], int]:
    """Also returns the number of rows."""
    if not hasattr(fields, "items"):
        raise TypeError(f"Give a dict or a TensorDict of columns, not a {type(fields).__name__}.")
    given = dict(fields.items())
    encoded = {field: columns.encode(field, given[field]) for field in names("A field's name", given)}
    sizes = {field: len(each.sizes) for field, each in encoded.items()}
    if len(set(sizes.values())) != 1:
        raise ValueError(f"Give one or more fields with the same number of rows, but these have {sizes}.")
    return encoded, count("The number of rows in a write", max(sizes.values()), 0, MAX_CALL_ROWS)


def build_write(
    partition: str,
    rows: int,
    ids: Iterable[Key] | None,
    groups: Iterable[Key] | None,
    group_size: int | None,
    versions: Version | Iterable[Version] | None,
) -> Write:
    prefix = randomness.token_hex(8)
    keys: list[Key] = (
        [f"{prefix}-{place}" for place in range(rows)] if ids is None else _keys("ids", ids, rows)
    )
    if len(set(keys)) < rows:
        raise ValueError(f"The id {Counter(keys).most_common(1)[0][0]!r} is given to more than one row.")
    if groups is None and group_size is not None:
        raise ValueError("group_size needs groups, which gives each row's group.")
    if isinstance(versions, Integral | int | WeightVersion):
        versions = [versions] * rows
    return Write(
        partition,
        keys,
        None if groups is None else _keys("groups", groups, rows),
        None if group_size is None else count("group_size", group_size),
        None if versions is None else [stamp(each) for each in _for_each_row("versions", versions, rows)],
    )


def _keys(what: str, values: Iterable[Key], rows: int) -> list[Key]:
    listed, each = _for_each_row(what, values, rows), f"Each of {what}"
    kinds = set(map(type, listed))
    if kinds == {int} and -_LARGEST <= min(listed) <= max(listed) <= _LARGEST:
        return listed
    is_plain = kinds == {str} and all(listed) and "".join(listed).isprintable()
    if is_plain and max(map(len, listed)) <= MAX_NAME_LENGTH:
        return listed
    return [count(each, key, -_LARGEST) if isinstance(key, Integral) else name(each, key) for key in listed]


def _for_each_row(what: str, values: Any, rows: int) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | set | frozenset | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list with an item for each row, but it is {values!r:.80}.")
    if len(listed := list(values)) != rows:
        raise ValueError(f"The fields have {rows} rows, but {what} has {len(listed)} items.")
    return listed
