"""What the agent changes in a request. All other fields pass through as they were written."""

import hashlib
from collections.abc import Collection

import msgspec

from rollout_fleet.protocol.http import TOKENS_PATH, BadRequest, read_fields
from rollout_fleet.tensors.adapters import NO_ADAPTER_SALT


class RequestBody:
    def __init__(self, body: bytes, adapter_names: Collection[str]) -> None:
        """The engine does not know `adapter_names`. They mean the policy, as a request with no name does."""
        self._fields: dict[str, object] = dict(read_fields(body))
        self.model = self._read("model")
        if self.model in adapter_names:
            self.model = None
            del self._fields["model"]

    def for_lookup(self) -> bytes:
        return msgspec.json.encode(self._fields)

    def for_generation(self, path: str, salt: str, *, without_adapter: bool) -> bytes:
        """Salts the cache key and asks for the weight versions."""
        if not isinstance(own_salt := self._read("cache_salt"), str | None):
            raise BadRequest("cache_salt must be a string.")
        if self._read("use_beam_search"):
            raise BadRequest("Beam search does not label its tokens with a version. Remove use_beam_search.")
        # Hashed, since vLLM limits a salt's length and characters.
        hashed = hashlib.blake2b(f"{salt}:{own_salt or ''}".encode(), digest_size=16).hexdigest()
        changes: dict[str, object] = {"cache_salt": NO_ADAPTER_SALT + hashed if without_adapter else hashed}
        if path != TOKENS_PATH:
            changes["return_weight_versions"] = True
        return msgspec.json.encode(self._fields | changes)

    def _read(self, name: str) -> object:
        field = self._fields.get(name)
        try:
            return msgspec.json.decode(field) if isinstance(field, msgspec.Raw) else None
        except (ValueError, RecursionError) as error:
            raise BadRequest(f"The body must be one JSON object: {error}.") from error
