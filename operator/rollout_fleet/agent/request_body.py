"""What the agent changes in a generation request. All other fields pass through as they were written."""

import hashlib
from collections.abc import Collection
from contextlib import suppress

import msgspec

from rollout_fleet.protocol.http import TOKENS_PATH, BadRequest, read_fields


def prepare_request(path: str, body: bytes, salt: str, model_names: Collection[str] = ()) -> bytes:
    """Salts the cache key and asks for the weight versions."""
    fields = without_model_name(body, model_names)
    try:
        own_salt, beam_search = (_value(fields.get(name)) for name in ("cache_salt", "use_beam_search"))
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"The body must be one JSON object: {error}.") from error
    if not isinstance(own_salt, str | None):
        raise BadRequest("cache_salt must be a string.")
    if beam_search:
        raise BadRequest("Beam search does not label its tokens with a version. Remove use_beam_search.")

    # Hashed, since vLLM limits a salt's length and characters.
    fields["cache_salt"] = hashlib.blake2b(f"{salt}:{own_salt or ''}".encode(), digest_size=16).hexdigest()
    if path != TOKENS_PATH:
        fields["return_weight_versions"] = True
    return msgspec.json.encode(fields)


def without_model_name(body: bytes, names: Collection[str]) -> dict[str, object]:
    """The engine does not know these names for its one model, which is what a request with none gets."""
    fields: dict[str, object] = dict(read_fields(body))
    with suppress(ValueError, RecursionError):
        if names and _value(fields.get("model")) in names:
            del fields["model"]
    return fields


def _value(field: object) -> object:
    return msgspec.json.decode(field) if isinstance(field, msgspec.Raw) else None
