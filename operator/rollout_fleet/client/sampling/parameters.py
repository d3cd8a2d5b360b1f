"""Checks prompts and sampling parameters, and derives each request's seed."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, TypedDict, cast

import msgspec

from rollout_fleet.client.sampling.tables import rows_of
from rollout_fleet.trajectories.trajectory import Prompt


class Sampling(TypedDict, total=False):
    """vLLM's sampling parameters. vLLM ignores names that it does not know, so they are checked here."""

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


Fields = dict[str, Any]
"""The fields of one request to vLLM: the sampling parameters, with those of `extra_body` among them."""

_WHOLE_NUMBER = (int, "a whole number")
_NUMBER = (float, "a number")
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("max_tokens", "min_tokens", "top_k", "seed"), _WHOLE_NUMBER),
    **dict.fromkeys(("top_logprobs", "prompt_logprobs"), _WHOLE_NUMBER),
    **dict.fromkeys(("temperature", "top_p", "min_p"), _NUMBER),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), _NUMBER),
    "stop": (str | list[str], "text or a list of texts"),
    "stop_token_ids": (list[int], "a list of token ids"),
    "ignore_eos": (bool, "True or False"),
    "logprobs": (int | bool, "a whole number"),
    "chat_template_kwargs": (dict[str, Any], "a dict"),
}
"""The type of each field, and how an error names that type."""
_FIXED_FIELDS = {
    "n": (1, "Use group_size."),
    "stream": (False, "To stream tokens, use an OpenAI client on fleet.url."),
    "echo": (False, "A trajectory has the prompt's tokens, and prompt_logprobs gives their logprobs."),
    "prompt": (None, "Pass it as the prompt."),
    "messages": (None, "Pass them as the prompt."),
}
"""The only value that the client can take for each of these, and what to do in place of another."""
_NO_SEED = -1
"""vLLM reads this seed as none."""


def as_prompts(prompts: Prompt | Iterable[Prompt]) -> list[Prompt]:
    """Returns one prompt or many as a checked list. Tensors and arrays of token ids become lists."""
    items: list[Any]
    if isinstance(prompts, str | Mapping):
        items = [prompts]
    else:
        items = list(rows_of(_plain(prompts)))
        if items and isinstance(items[0], Integral | Mapping):  # these are one prompt's tokens or messages
            items = [items]
    return [checked_prompt(_plain(item), index) for index, item in enumerate(items)]


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def checked_prompt(prompt: object, index: int) -> Prompt:
    """Returns the prompt in plain types, or raises ValueError with its index."""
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
    """Raises TypeError or ValueError, with the argument's name, for what would be misread or ignored."""
    if not isinstance(group_size, Integral):
        raise TypeError(f"group_size must be a whole number, but it is {group_size!r:.80}.")
    if group_size < 1:
        raise ValueError(f"group_size must be 1 or more, but it is {group_size}.")
    if unknown := sampling.keys() - Sampling.__optional_keys__:
        advice = "Use group_size." if "n" in unknown else "Pass other fields of vLLM's request in extra_body."
        raise TypeError(f"There is no sampling parameter {min(unknown)!r}. {advice}")
    extra_body = sampling.get("extra_body") or {}
    if not isinstance(extra_body, Mapping):
        raise TypeError(f"extra_body must be a dict, but it is {extra_body!r:.80}.")
    for name, value in fields_of(sampling).items():
        if value is not None:
            _check_field(name, value)


def fields_of(sampling: Sampling) -> Fields:
    """Returns the parameters as fields of a request, in JSON's types."""
    result: Fields = dict(normalized(sampling))
    extra_body = result.pop("extra_body", {})
    return {name: to_json_types(value, name) for name, value in (result | extra_body).items()}


def normalized(sampling: Sampling) -> Sampling:
    """Returns the parameters with those that were given in `extra_body` moved out of it. Those win."""
    result: Fields = dict(sampling)
    extra_body = dict(result.pop("extra_body", None) or {})
    if "max_completion_tokens" in extra_body:
        extra_body["max_tokens"] = extra_body.pop("max_completion_tokens")
    outer = result.get("chat_template_kwargs")
    inner = extra_body.get("chat_template_kwargs")
    if isinstance(outer, Mapping) and isinstance(inner, Mapping):
        extra_body["chat_template_kwargs"] = {**outer, **inner}
    for name in extra_body.keys() & Sampling.__optional_keys__ - {"extra_body"}:
        result[name] = extra_body.pop(name)
    if extra_body:
        result["extra_body"] = extra_body
    return cast(Sampling, result)


def overridden(sampling: Sampling, changes: Sampling) -> Sampling:
    """Returns the parameters with the changes, which win even over a field of `extra_body`."""
    sampling, changes = normalized(sampling), normalized(changes)
    merged = sampling | changes
    merged["extra_body"] = {**sampling.get("extra_body", {}), **changes.get("extra_body", {})}
    return merged


def seeded(sampling: Sampling, *coordinates: int) -> Sampling:
    """Returns the parameters with a seed for the request at these coordinates, if they have a seed.

    Two requests with one seed draw the same noise, so on one prompt they give the same sample. The new seed
    is a hash, because with sums the seeds of one step would come again at the next.
    """
    sampling = normalized(sampling)
    seed = sampling.get("seed")
    if seed is None or seed == _NO_SEED:
        return sampling
    digest = hashlib.blake2b(str([int(seed), *map(int, coordinates)]).encode(), digest_size=8).digest()
    return sampling | {"seed": int.from_bytes(digest) >> 1}  # vLLM's seeds are signed 64-bit integers


def to_json_types(value: object, name: str) -> Any:
    """Returns the value with lists, dicts and numbers in place of arrays, tensors and a config's nodes."""

    def convert(other: Any) -> object:
        if hasattr(other, "tolist"):
            return other.tolist()
        if hasattr(other, "model_dump"):  # as a message from OpenAI's client is
            return other.model_dump(exclude_none=True)
        if isinstance(other, Mapping):
            return dict(other)
        if isinstance(other, Sequence) and not isinstance(other, str):
            return list(other)
        raise TypeError(f"{name} holds a {type(other).__name__}, which cannot be sent as JSON.")

    return msgspec.to_builtins(value, enc_hook=convert)


def _check_field(name: str, value: Any) -> None:
    if name in _TYPES:
        kind, in_words = _TYPES[name]
        try:
            msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise TypeError(f"{name} must be {in_words}, but it is {value!r:.80}.") from None
    if name in _FIXED_FIELDS:
        only_value, advice = _FIXED_FIELDS[name]
        if value != only_value:
            raise ValueError(f"extra_body cannot set {name}. {advice}")
    # JSON has no NaN or infinity. They would be sent as null, which vLLM reads as the default.
    if not all(map(math.isfinite, _floats_in(value))):
        raise ValueError(f"{name} must be finite, but it is {value!r:.80}.")
    if isinstance(value, int) and name != "seed" and not -(2**63) <= value < 2**63:
        raise ValueError(f"{name} must fit in 64 bits, but it is {value!r:.80}.")


def _floats_in(value: object) -> Iterator[float]:
    if isinstance(value, float):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _floats_in(each)
