"""Reads vLLM's replies as trajectories."""

import io
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.sampling.parameters import Fields
from rollout_fleet.client.sampling.requests import wants_top_logprobs
from rollout_fleet.trajectories.trajectory import Trajectory

T = TypeVar("T")

Decode = Callable[[Sequence[int]], Awaitable[str]]


class _Span(msgspec.Struct):
    version: str
    epoch: int
    start: int
    end: int


class _ChatLogprob(msgspec.Struct):
    logprob: float


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float] = []
    content: list[_ChatLogprob] | None = None


class _Message(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] | None = None


class _Choice(msgspec.Struct):
    finish_reason: str
    stop_reason: int | str | None = None
    text: str = ""
    message: _Message | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    weight_versions: list[_Span] | None = None
    routed_experts: bytes | None = None
    """A .npy file, in base64."""


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _Details | None = None


_PromptLogprobs = list[dict[int, _ChatLogprob] | None]


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage
    prompt_token_ids: list[int] | None = None


class _Candidate(msgspec.Struct):
    token: str
    logprob: float


class _ChatCandidates(msgspec.Struct):
    top_logprobs: list[_Candidate]


class _Candidates(msgspec.Struct):
    top_logprobs: list[dict[str, float]] = []
    content: list[_ChatCandidates] | None = None


class _Scored(msgspec.Struct):
    logprobs: _Candidates | None = None
    prompt_logprobs: _PromptLogprobs | None = None


class _ScoredReply(msgspec.Struct):
    """The parts of a reply that are large, and so are read only for a caller who asked for them."""

    choices: tuple[_Scored]
    prompt_logprobs: _PromptLogprobs | None = None


async def read_trajectory(answer: bytes, fields: Fields, decode: Decode) -> Trajectory:
    """Reads the answer to a request with these fields. `decode` is called only if vLLM parsed the text."""
    reply = _read(answer, _Reply)
    (choice,) = reply.choices
    prompt, sampled = choice.prompt_token_ids or reply.prompt_token_ids or [], choice.token_ids or []
    given = choice.logprobs or _Logprobs()
    logprobs = [token.logprob for token in given.content] if given.content else given.token_logprobs
    versions: list[WeightVersion | None] = []
    spans = [(WeightVersion(span.epoch, int(span.version)), span) for span in choice.weight_versions or ()]
    for version, span in spans:
        versions += [version] * (span.end - span.start)
    if not len(sampled) == len(logprobs) == len(versions):
        raise FleetError(
            f"The answer has {len(sampled)} tokens, {len(logprobs)} logprobs and {len(versions)} versions."
        )

    details = reply.usage.prompt_tokens_details or _Details()
    metadata: dict[str, Any] = {"cached_tokens": details.cached_tokens or 0}
    if choice.routed_experts:
        metadata["routed_experts"] = np.load(io.BytesIO(choice.routed_experts), allow_pickle=False)
    if choice.message and choice.message.tool_calls:
        metadata["tool_calls"] = choice.message.tool_calls
    if wants_top_logprobs(fields):
        metadata["top_logprobs"] = _read_top_logprobs(answer)
    if fields.get("prompt_logprobs") is not None:
        metadata["prompt_logprobs"] = _read_prompt_logprobs(answer)
    return Trajectory(
        token_ids=prompt + sampled,
        loss_mask=[False] * len(prompt) + [True] * len(sampled),
        logprobs=[0.0] * len(prompt) + logprobs,
        versions=[None] * len(prompt) + versions,
        text=await _read_text(choice, fields, decode),
        finish_reason="stop" if choice.finish_reason == "tool_calls" else choice.finish_reason,
        metadata=metadata,
        oldest_version=min((version for version, _ in spans), default=None),
    )


def read_scores(answer: bytes, tokens: Sequence[Any]) -> list[float]:
    """Returns the logprob of each of the prompt's tokens, and 0 for the first."""
    try:
        places = zip(_read_prompt_logprobs(answer), tokens, strict=True)
        return [top[token] if top else 0.0 for top, token in places]
    except (ValueError, KeyError) as error:
        raise FleetError(f"The answer lacks the logprobs of the prompt's tokens: {error}.") from error


async def _read_text(choice: _Choice, fields: Fields, decode: Decode) -> str:
    """A tool or reasoning parser takes its part out of a chat's text, so that text is decoded again."""
    if choice.message is None:
        return choice.text
    if not (choice.message.tool_calls or choice.message.reasoning):
        return choice.message.content or ""
    tokens, has_stopped = choice.token_ids or [], choice.finish_reason in ("stop", "tool_calls")
    shows_stop = fields.get("include_stop_str_in_output")
    if isinstance(stop := choice.stop_reason, str):
        text = (await decode(tokens)).rpartition(stop)[0]
        return text + stop if shows_stop else text
    return await decode(tokens[:-1] if has_stopped and not shows_stop else tokens)


def _read_top_logprobs(answer: bytes) -> list[dict[int, float]]:
    given = _read(answer, _ScoredReply).choices[0].logprobs or _Candidates()
    of_chat = [{each.token: each.logprob for each in place.top_logprobs} for place in given.content or ()]
    return [
        {int(token.removeprefix("token_id:")): logprob for token, logprob in place.items()}
        for place in of_chat or given.top_logprobs
    ]


def _read_prompt_logprobs(answer: bytes) -> list[dict[int, float]]:
    reply = _read(answer, _ScoredReply)
    places = reply.prompt_logprobs or reply.choices[0].prompt_logprobs or ()
    return [{token: each.logprob for token, each in (place or {}).items()} for place in places]


def _read(answer: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(answer, type=kind)
    except msgspec.DecodeError as error:
        raise FleetError(f"The answer is not that of a Rollout Fleet gateway: {error}.") from error
