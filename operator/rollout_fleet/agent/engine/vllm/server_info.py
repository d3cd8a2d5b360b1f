"""Corrects what an engine says of itself, for trainers that take the fleet for one vLLM server."""

import re
from typing import Any

import msgspec

from rollout_fleet.protocol.target_history import HISTORY_LENGTH

_SECRET = re.compile(r"(^|_)(hf_token|api_key|access_key|secret|password|credentials|extra_config)(_|$)")


def as_one_server(config: dict[str, Any]) -> dict[str, Any]:
    """Returns vLLM's config as a trainer should see it, with no secrets.

    A trainer need not address each data-parallel copy, since a sync reaches all. Nor need it make room for a
    new adapter, since that replaces the last.
    """
    shown: dict[str, Any] = _without_secrets(config)
    shown["parallel_config"] = (shown.get("parallel_config") or {}) | {"data_parallel_size": 1}
    if shown.get("lora_config"):
        shown["lora_config"]["max_loras"] = HISTORY_LENGTH
    return shown


def with_model_name(name: str, listing: bytes) -> bytes:
    """Returns the list of models with one more, which is the first under another name."""
    models = msgspec.json.decode(listing)
    if cards := models.get("data"):
        cards.append(cards[0] | {"id": name})
    return msgspec.json.encode(models)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_secrets(each) for each in value]
    if not isinstance(value, dict):
        return value
    return {name: None if _SECRET.search(name) else _without_secrets(each) for name, each in value.items()}
