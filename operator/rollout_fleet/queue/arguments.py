"""Checks the arguments that a user gives a queue, before any of them reaches the index.

`what` names the argument in the error.
"""

import math
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.queue.messages import Key, Settings, VersionStamp, WriteRequest
from rollout_fleet.queue.storage import columns
from rollout_fleet.queue.storage.stores import FolderStore, Store
from rollout_fleet.runtime import randomness

MAX_NAME_LENGTH = 512
MAX_FIELDS = 1024
MAX_CALL_ROWS = 1_000_000
_MAX_INTEGER = 2**62

Version = int | WeightVersion


def name(what: str, value: object) -> str:
    """Returns the value if it is text that SQLite can store unchanged."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, but it is {value!r:.80}.")
    is_utf8 = value.encode(errors="replace").decode() == value
    if not 0 < len(value) <= MAX_NAME_LENGTH or "\0" in value or not is_utf8:
        raise ValueError(
            f"{what} must have 1 to {MAX_NAME_LENGTH} characters and no NUL, but it is {value!r:.80}."
        )
    return str(value)


def names(what: str, values: str | Iterable[str]) -> list[str]:
    """Returns one name or several as a list without repeats."""
    listed = [name(what, each) for each in ([values] if isinstance(values, str) else values)]
    if len(listed) > MAX_FIELDS:
        raise ValueError(f"A call may name {MAX_FIELDS} fields or tasks, and this one names {len(listed)}.")
    return list(dict.fromkeys(listed))


def count(what: str, value: Any, least: int = 1, most: int = _MAX_INTEGER) -> int:
    """Returns an integer of any library as an int, if it is within the bounds."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, but it is {value!r:.80}.")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{what} must be from {least} to {most}, but it is {number}.")
    return number


def timeout(value: float | None) -> float:
    """Returns the timeout in seconds, which is infinite for None."""
    if value is not None and not value >= 0:
        raise ValueError(f"timeout must be 0 or more, or None, but it is {value}.")
    return math.inf if value is None else value


def lease_seconds(value: float) -> float:
    if not 0 < value < 1e9:
        raise ValueError(f"lease_seconds must be above 0, and finite, but it is {value}.")
    return float(value)


def max_staleness(value: int | None) -> int | None:
    return None if value is None else count("max_staleness", value, least=0)


def stamp(version: Version) -> VersionStamp:
    if isinstance(version, WeightVersion):
        return count("An epoch", version.epoch, least=0), count("A version", version.version, least=0)
    return None, count("A version", version, least=0)


def build_settings(
    payloads: Store | None,
    max_rows: int | None,
    max_bytes: int | None,
    free_after: str | Iterable[str] | None,
) -> Settings:
    if payloads is not None and (isinstance(payloads, type) or not hasattr(payloads, "chunk_bytes")):
        raise TypeError(f"payloads must be a TransferQueueStore() or None, but it is {payloads!r:.80}.")
    return Settings(
        payloads=payloads.kind if payloads else FolderStore.kind,
        max_rows=None if max_rows is None else count("max_rows", max_rows),
        max_bytes=None if max_bytes is None else count("max_bytes", max_bytes),
        free_after=None if free_after is None else sorted(names("A task's name", free_after)),
    )


def encode_fields(fields: Mapping[str, Any]) -> tuple[dict[str, columns.Encoded], int]:
    """Returns each column as bytes, and the number of rows, which must be the same in all."""
    if not hasattr(fields, "items"):
        raise TypeError(f"Give a dict or a TensorDict of columns, not a {type(fields).__name__}.")
    given = dict(fields.items())
    encoded = {field: columns.encode(field, given[field]) for field in names("A field's name", given)}
    rows = {field: len(column.sizes) for field, column in encoded.items()}
    if len(set(rows.values())) != 1:
        raise ValueError(f"Give one or more fields with the same number of rows, but these have {rows}.")
    return encoded, count("The number of rows in a write", max(rows.values()), least=0, most=MAX_CALL_ROWS)


def unique_ids(ids: Iterable[Key] | None, rows: int) -> list[Key]:
    """Returns a different id for each row: those that were given, or else new ones."""
    if ids is None:
        prefix = randomness.token_hex(8)
        return [f"{prefix}-{position}" for position in range(rows)]
    keys = _keys("ids", ids, rows)
    if len(set(keys)) < rows:
        ((repeated, _),) = Counter(keys).most_common(1)
        raise ValueError(f"The id {repeated!r} is given to more than one row.")
    return keys


def build_write(
    partition: str,
    rows: int,
    *,
    ids: Iterable[Key] | None,
    groups: Iterable[Key] | None,
    group_size: int | None,
    versions: Version | Iterable[Version] | None,
) -> WriteRequest:
    """Returns the request for a write of so many rows. Its pieces are added once the values are stored."""
    keys = unique_ids(ids, rows)
    if groups is None and group_size is not None:
        raise ValueError("group_size needs groups, which gives each row's group.")
    return WriteRequest(
        partition,
        keys,
        groups=None if groups is None else _keys("groups", groups, rows),
        group_size=None if group_size is None else count("group_size", group_size),
        stamps=None if versions is None else _stamps(versions, rows),
    )


def _stamps(versions: Version | Iterable[Version], rows: int) -> list[VersionStamp]:
    if isinstance(versions, Integral | int | WeightVersion):
        versions = [versions] * rows
    return [stamp(each) for each in _one_per_row("versions", versions, rows)]


def _keys(what: str, values: Iterable[Key], rows: int) -> list[Key]:
    keys = _one_per_row(what, values, rows)
    if _are_plainly_valid(keys):
        return keys
    each = f"Each of {what}"
    return [count(each, key, -_MAX_INTEGER) if isinstance(key, Integral) else name(each, key) for key in keys]


def _are_plainly_valid(keys: list[Any]) -> bool:
    """Checks the usual lists, of ints alone or of text alone, without a Python call for each row."""
    kinds = set(map(type, keys))
    if kinds == {int}:
        return bool(-_MAX_INTEGER <= min(keys) <= max(keys) <= _MAX_INTEGER)
    if kinds == {str}:
        return all(keys) and "".join(keys).isprintable() and max(map(len, keys)) <= MAX_NAME_LENGTH
    return False


def _one_per_row(what: str, values: Any, rows: int) -> list[Any]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if isinstance(values, str | bytes | set | frozenset | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{what} must be a list with an item for each row, but it is {values!r:.80}.")
    listed = list(values)
    if len(listed) != rows:
        raise ValueError(f"The fields have {rows} rows, but {what} has {len(listed)} items.")
    return listed
