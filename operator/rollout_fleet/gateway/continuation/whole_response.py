"""Joins a stream's chunks into the response that the engine would have given in one piece.

Lists and strings are spliced as they were written. Parsing their items would be most of a gateway's work.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import msgspec
from msgspec import Raw

from rollout_fleet.gateway.continuation.request import GenerationRequest
from rollout_fleet.protocol.http import TOKENS_PATH
from rollout_fleet.runtime import clock

_NULL = Raw(b"null")
_SPLICED = ("text", "token_ids", "sampling_mask")
"""The fields of a choice of which each chunk has a part. Of the others, the last value counts."""

_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_read_choices = msgspec.json.Decoder(list[dict[str, Raw]]).decode


def join_chunks(request: GenerationRequest, encoded_chunks: Iterable[bytes], model: str) -> bytes:
    """Returns the body of the whole response."""
    chunks = list(map(_read_fields, encoded_chunks))
    choice = _join_choices(part for chunk in chunks for part in _read_choices(chunk.pop("choices")))
    # Not every route's chunks have these two.
    response: dict[str, object] = {"model": model, "created": int(clock.time())}
    response |= {name: values[-1] for name, values in _values_by_name(chunks).items() if values}
    if not request.wants_token_ids:
        response["prompt_token_ids"] = choice["prompt_token_ids"] = None
        if request.path != TOKENS_PATH:
            choice["token_ids"] = None
    return msgspec.json.encode(response | {"choices": [choice]})


def _join_choices(parts: Iterable[Mapping[str, Raw]]) -> dict[str, object]:
    fields = _values_by_name(parts)
    choice: dict[str, object] = {name: values[-1] if values else None for name, values in fields.items()}
    choice |= {name: _splice(fields[name]) for name in _SPLICED if fields.get(name)}
    if logprobs := _values_by_name(map(_read_fields, fields.get("logprobs", ()))):
        choice["logprobs"] = {name: _splice(values) for name, values in logprobs.items()}
    return choice


def _values_by_name(objects: Iterable[Mapping[str, Raw]]) -> dict[str, list[Raw]]:
    """Returns each field's values in order, less the nulls. A field that is always null has an empty list."""
    found: dict[str, list[Raw]] = defaultdict(list)
    for fields in objects:
        for name, value in fields.items():
            values = found[name]
            if value != _NULL:
                values.append(value)
    return found


def _splice(values: Sequence[Raw]) -> Raw:
    """Returns several JSON lists as one list, or several JSON strings as one string."""
    if not values:
        return _NULL
    first = memoryview(values[0])
    opening, closing = bytes(first[:1]), bytes(first[-1:])
    separator = b"," if opening == b"[" else b""
    contents = (memoryview(value)[1:-1] for value in values if len(value) > 2)
    return Raw(b"".join((opening, separator.join(contents), closing)))
