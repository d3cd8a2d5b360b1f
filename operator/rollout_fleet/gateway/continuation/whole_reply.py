"""Puts a stream's events together as the reply that the engine would have given in one piece.

Lists and strings are spliced as they were written. Reading their items would be most of a gateway's work.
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
_read_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_read_choices = msgspec.json.Decoder(list[dict[str, Raw]]).decode


def whole_reply(order: GenerationRequest, events: Iterable[bytes], model: str) -> bytes:
    chunks = list(map(_read_fields, events))
    choices = _by_name(choice for chunk in chunks for choice in _read_choices(chunk.pop("choices")))
    # Not every route streams the first two.
    reply: dict[str, object] = {"model": model, "created": int(clock.time())}
    reply |= {name: values[-1] for name, values in _by_name(chunks).items() if values}
    whole: dict[str, object] = {name: values[-1] if values else None for name, values in choices.items()}
    whole |= {name: _spliced(choices[name]) for name in _SPLICED if choices.get(name)}
    if logprobs := _by_name(map(_read_fields, choices.get("logprobs", ()))):
        whole["logprobs"] = {name: _spliced(values) for name, values in logprobs.items()}
    if not order.wants_token_ids:
        reply["prompt_token_ids"] = whole["prompt_token_ids"] = None
        if order.path != TOKENS_PATH:
            whole["token_ids"] = None
    return msgspec.json.encode(reply | {"choices": [whole]})


def _by_name(objects: Iterable[Mapping[str, Raw]]) -> dict[str, list[Raw]]:
    """Each field's values, less the nulls."""
    found: dict[str, list[Raw]] = defaultdict(list)
    for fields in objects:
        for name, value in fields.items():
            found[name] += () if value == _NULL else (value,)
    return found


def _spliced(values: Sequence[Raw]) -> Raw:
    if not values:
        return _NULL
    first = memoryview(values[0])
    insides = (memoryview(value)[1:-1] for value in values if len(value) > 2)
    return Raw(b"".join((first[:1], (b"," if first[0] == ord("[") else b"").join(insides), first[-1:])))
