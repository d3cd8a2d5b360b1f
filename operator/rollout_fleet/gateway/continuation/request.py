"""What a generation request asks for, and how to ask another replica for the rest of it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from rollout_fleet.protocol.engine import RequestDefaults
from rollout_fleet.protocol.http import CHAT_PATH, COMPLETIONS_PATH, TOKENS_PATH, read_fields

CHECKPOINT_TOKENS = 128
"""For a caller that does not stream, the gateway takes tokens in lots of this many, and so loses no more."""

_CHAT_ONLY = {"messages", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}
# These mean the same when the tokens so far are put in the prompt. Any field not named here may not.
_CARRIED = _CHAT_ONLY | {
    *(
        "model",
        "prompt",
        "token_ids",
        "sampling_params",
        "add_special_tokens",
        "cache_salt",
        "priority",
        "user",
    ),
    *("max_tokens", "max_completion_tokens", "min_tokens", "ignore_eos", "stop_token_ids", "seed"),
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logit_bias", "allowed_token_ids"),
    *("logprobs", "top_logprobs", "return_token_ids", "return_tokens_as_token_ids", "return_weight_versions"),
    *("stream", "stream_options", "stream_interval", "skip_special_tokens", "request_id", "session_id"),
}
_CARRIED_WHEN_OFF = {
    "stop",
    "echo",
    "frequency_penalty",
    "presence_penalty",
    "bad_words",
    "tools",
    "use_beam_search",
}
_NULL = msgspec.Raw(b"null")
_OFF = re.compile(rb"false|0|0\.0|\[\s*\]")
_ONE_PROMPT = re.compile(rb'"|\[\s*[0-9]')


class _Part(msgspec.Struct):
    type: str = "text"


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None


class GenerationRequest:
    """It raises only for a body that is no JSON object. Any other fault is left for the engine to name."""

    def __init__(self, path: str, body: bytes) -> None:
        self.path = path
        self.body = body
        self._fields = read_fields(body)
        nested = _read(self._fields, "sampling_params", dict[str, msgspec.Raw]) or {}
        self._sampling = nested if path == TOKENS_PATH else self._fields
        self.streams = bool(_read(self._fields, "stream", bool))
        self.wants_token_ids = bool(_read(self._fields, "return_token_ids", bool))
        self.wants_usage = bool(
            (_read(self._fields, "stream_options", dict[str, Any]) or {}).get("include_usage")
        )
        self.top_logprobs: int = _read(self._fields, "top_logprobs", int) or 0
        self.model: str | None = _read(self._fields, "model", str)
        self.max_tokens: int | None = _read(self._sampling, "max_tokens", int)
        if path == CHAT_PATH:
            self.max_tokens = _read(self._fields, "max_completion_tokens", int) or self.max_tokens
        elif path == COMPLETIONS_PATH and self.max_tokens is None:
            self.max_tokens = 16  # vLLM's default, which it also takes for a null
        self.budget = self.max_tokens
        """The most tokens that the whole answer may have, over all replicas."""

    @property
    def scores_prompt(self) -> bool:
        asked = (self._sampling.get(name, _NULL) for name in ("prompt_logprobs", "prompt_logprob_token_ids"))
        echoes = _read(self._fields, "echo", bool) and self._fields.get("logprobs", _NULL) != _NULL
        return bool(echoes) or any(each != _NULL for each in asked)

    def take_defaults(self, defaults: RequestDefaults) -> None:
        """Counts the engine's own limit on tokens into the budget, or the next engine would count anew."""
        if self.path == TOKENS_PATH:
            applies = "max_tokens" not in self._sampling
        else:
            applies = self.max_tokens is None or defaults.is_cap
        limits = (self.max_tokens, defaults.max_tokens if applies else None)
        self.budget = min((each for each in limits if each is not None), default=None)

    def is_penalized_by(self, defaults: RequestDefaults) -> bool:
        """These penalties count only the sampled tokens, so they would forget the ones put in a prompt."""
        left_out = (self._fields.get(name, _NULL) == _NULL for name in defaults.penalties)
        return self.path != TOKENS_PATH and any(left_out)

    @property
    def slots(self) -> int:
        prompts = None if self._has_one_prompt() else _read(self._fields, "prompt", list[msgspec.Raw])
        return max(1, (_read(self._sampling, "n", int) or 1) * len(prompts or [None]))

    def can_continue(self) -> bool:
        """A short whole answer is as well begun again. A whole chat answer is, since vLLM may parse it."""
        is_worth_it = self.budget is None or self.budget > CHECKPOINT_TOKENS
        if not self.streams and (
            self.path == CHAT_PATH or not is_worth_it or "stream_options" in self._fields
        ):
            return False
        if self.path == CHAT_PATH:
            messages = _read(self._fields, "messages", list[_Message]) or []
            parts = (part for each in messages if isinstance(each.content, list) for part in each.content)
            if not messages or any(part.type != "text" for part in parts):
                return False
        fields = {**self._fields, **self._sampling}
        return self._has_one_prompt() and all(
            _is_carried(name, bytes(raw)) for name, raw in fields.items() if name not in _CARRIED
        )

    def first_request(self) -> bytes:
        return self._encode(dict(self._fields), dict(self._sampling))

    def next_request(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, bytes]:
        """Token ids go as they are, so nothing is ever encoded twice. A chat goes on as a completion."""
        fields: dict[str, object] = {
            name: raw for name, raw in self._fields.items() if name not in _CHAT_ONLY
        }
        sampling: dict[str, object] = dict(self._sampling) if self.path == TOKENS_PATH else {}
        fields["token_ids" if self.path == TOKENS_PATH else "prompt"] = [*prompt, *tokens]
        if self.path == CHAT_PATH:
            fields["logprobs"] = self.top_logprobs if _read(self._fields, "logprobs", bool) else None
            fields = {name: each for name, each in fields.items() if name not in _CHAT_SPELLINGS}
        if self.budget is not None:
            sampling["max_tokens"] = self.budget - len(tokens)
        sampling["min_tokens"] = max(0, (_read(self._sampling, "min_tokens", int) or 0) - len(tokens))
        if (seed := _read(self._sampling, "seed", int)) is not None:
            # With the same seed, the new tokens would be drawn with the same noise as the first ones were.
            sampling["seed"] = hash((seed, len(tokens)))
        return TOKENS_PATH if self.path == TOKENS_PATH else COMPLETIONS_PATH, self._encode(fields, sampling)

    def _encode(self, fields: dict[str, object], sampling: dict[str, object]) -> bytes:
        changes: dict[str, object] = {"stream": True, "return_token_ids": True}
        if not self.streams:
            changes["stream_options"] = {"include_usage": True}
            sampling["stream_interval"] = CHECKPOINT_TOKENS
        nested = {"sampling_params": sampling} if self.path == TOKENS_PATH else sampling
        return msgspec.json.encode(fields | nested | changes)

    def _has_one_prompt(self) -> bool:
        return self.path != COMPLETIONS_PATH or bool(_ONE_PROMPT.match(self._fields.get("prompt", b"")))


_CHAT_SPELLINGS = ("top_logprobs", "max_completion_tokens", "tools")


def _is_carried(name: str, value: bytes) -> bool:
    return (
        value == b"null"
        or (name, value) == ("n", b"1")
        or (name in _CARRIED_WHEN_OFF and bool(_OFF.fullmatch(value)))
    )


def _read(fields: Mapping[str, msgspec.Raw], name: str, kind: Any) -> Any:
    """None if the field is absent or of another type."""
    try:
        return msgspec.json.decode(fields[name], type=kind, strict=False) if name in fields else None
    except (ValueError, RecursionError):
        return None
