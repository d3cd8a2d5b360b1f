"""Turns prompts into requests, and replies into trajectories."""

import io
import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict

import msgspec
import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import FleetError
from rollout_fleet.protocol.http import CHAT_PATH, COMPLETIONS_PATH
from rollout_fleet.trajectories.trajectory import Prompt, Trajectory


class Sampling(TypedDict, total=False):
    """vLLM's sampling parameters. It ignores names that it does not know, so they are checked here."""

    max_tokens: int | None
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    chat_template_kwargs: Mapping[str, Any]
    extra_body: Mapping[str, Any]
    """Any other fields of vLLM's request."""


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


class _Choice(msgspec.Struct):
    finish_reason: str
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


class _Reply(msgspec.Struct):
    choices: tuple[_Choice]
    usage: _Usage
    prompt_token_ids: list[int] | None = None


class _Scored(msgspec.Struct):
    prompt_logprobs: list[dict[int, _ChatLogprob] | None]


class _ScoredReply(msgspec.Struct):
    choices: tuple[_Scored]


def as_prompts(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    """One prompt stands for a list of one. Tensors and arrays of token ids become lists."""
    items: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(_plain(prompts))
    if items and not isinstance(prompts, Mapping) and isinstance(items[0], Integral | Mapping):
        items = [items]
    return [checked_prompt(_plain(item), index) for index, item in enumerate(items)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def checked_prompt(prompt: object, index: int) -> Prompt:
    if isinstance(prompt, str) and prompt:
        return prompt
    if isinstance(prompt, list | tuple) and prompt:
        if all(isinstance(item, Integral) for item in prompt):
            return [int(item) for item in prompt]
        if all(isinstance(item, Mapping) and "role" in item for item in prompt):
            return [dict(item) for item in prompt]
    raise ValueError(
        f"Prompt {index} must be text, token ids or chat messages, and not empty: {prompt!r:.80}"
    )


def check_sampling(sampling: Sampling, group_size: int = 1) -> None:
    if operator.index(group_size) < 1:
        raise ValueError(f"group_size must be 1 or more, but it is {group_size}.")
    if unknown := sampling.keys() - Sampling.__optional_keys__:
        advice = "Use group_size." if "n" in unknown else "Pass other fields of vLLM's request in extra_body."
        raise TypeError(f"There is no sampling parameter {min(unknown)!r}. {advice}")


def build_request(prompt: Prompt, sample: int, sampling: Sampling) -> tuple[str, dict[str, object]]:
    """The path and body for one sample of a prompt."""
    body: dict[str, object] = {**sampling, **sampling.get("extra_body", {})}
    body.pop("extra_body", None)
    if isinstance(seed := body.get("seed"), int):
        body["seed"] = seed + sample  # with one seed, a group's samples would all be the same
    body |= {"n": 1, "stream": False, "echo": False, "return_token_ids": True}
    if isinstance(prompt[0], Mapping):
        return CHAT_PATH, body | {"messages": prompt, "logprobs": True, "top_logprobs": 0}
    body.pop("chat_template_kwargs", None)
    return COMPLETIONS_PATH, body | {"prompt": prompt, "logprobs": 0}


def read_trajectory(answer: bytes) -> Trajectory:
    try:
        reply = msgspec.json.decode(answer, type=_Reply)
    except msgspec.DecodeError as error:
        raise FleetError(f"The answer is not that of a Rollout Fleet gateway: {error}.") from error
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
    return Trajectory(
        token_ids=prompt + sampled,
        loss_mask=[False] * len(prompt) + [True] * len(sampled),
        logprobs=[0.0] * len(prompt) + logprobs,
        versions=[None] * len(prompt) + versions,
        text=(choice.message.content or "") if choice.message else choice.text,
        finish_reason=choice.finish_reason,
        metadata=metadata,
        oldest_version=min((version for version, _ in spans), default=None),
    )


def read_scores(answer: bytes, tokens: Sequence[Any]) -> list[float]:
    try:
        (choice,) = msgspec.json.decode(answer, type=_ScoredReply).choices
        places = zip(choice.prompt_logprobs, tokens, strict=True)
        return [top[token].logprob if top else 0.0 for top, token in places]
    except (ValueError, KeyError) as error:
        raise FleetError(f"The answer lacks the logprobs of the prompt's tokens: {error}.") from error
