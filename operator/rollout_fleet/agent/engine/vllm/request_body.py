"""What the agent changes in a request. All other fields pass through as they were written."""

import hashlib
from collections.abc import Collection

import msgspec

from rollout_fleet.protocol.http import TOKENS_PATH, BadRequest, read_fields
from rollout_fleet.tensors.adapters import NO_ADAPTER_SALT


class RequestBody:
    """A request's JSON body, of which only the top level is parsed."""

    def __init__(self, body: bytes, adapter_names: Collection[str]) -> None:
        self._fields: dict[str, object] = dict(read_fields(body))
        self.model = self._read("model")
        if self.model in adapter_names:
            # vLLM does not know these names. They mean the policy, as a request with no name does.
            self.model = None
            del self._fields["model"]

    def for_lookup(self) -> bytes:
        """Returns the body for a request in which the weights play no part."""
        return msgspec.json.encode(self._fields)

    def for_generation(self, path: str, salt: str, *, without_adapter: bool) -> bytes:
        """Returns the body with a salted cache key, and with a request for each token's weight version."""
        callers_salt = self._read("cache_salt")
        if not isinstance(callers_salt, str | None):
            raise BadRequest("cache_salt must be a string.")
        if self._read("use_beam_search"):
            raise BadRequest("Beam search does not label its tokens with a version. Remove use_beam_search.")

        # The salts are hashed, since vLLM limits a salt's length and characters.
        hashed = hashlib.blake2b(f"{salt}:{callers_salt or ''}".encode(), digest_size=16).hexdigest()
        changes: dict[str, object] = {"cache_salt": NO_ADAPTER_SALT + hashed if without_adapter else hashed}
        if path != TOKENS_PATH:  # that route always returns the versions
            changes["return_weight_versions"] = True
        return msgspec.json.encode(self._fields | changes)

    def _read(self, name: str) -> object:
        field = self._fields.get(name)
        try:
            return msgspec.json.decode(field) if isinstance(field, msgspec.Raw) else None
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"The body must be one JSON object: {error}.") from error
