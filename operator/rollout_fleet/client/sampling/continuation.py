"""Continues a sample that the fleet aborted, so that it ends as it would have without the break.

The tokens so far become the prompt of a new request. That request cannot see a character or a stop string
that began before the break. So while the text may end inside either, the sample goes on one token at a time,
and the client decodes the token and looks for the stop string.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.sampling.parameters import Sampling, seeded
from rollout_fleet.client.sampling.replies import Decode
from rollout_fleet.trajectories.trajectory import Trajectory

ABORT = "abort"
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
"""What the first bytes of a character decode to. vLLM holds them back until the rest has been sampled."""

Request = Callable[[list[int], Sampling, WeightVersion], Awaitable[Trajectory]]
"""Samples what follows the given tokens, from the given version or a later one."""


class Continuation:
    """Finishes one aborted sample. `max_tokens` counts the tokens that it has already."""

    def __init__(self, sampling: Sampling, max_tokens: int, request: Request, decode: Decode) -> None:
        self._sampling = sampling
        self._max_tokens = max_tokens
        self._min_tokens = sampling.get("min_tokens") or 0
        stop = sampling.get("stop") or ()
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        self._request = request
        self._decode = decode

    async def finish(self, sample: Trajectory) -> Trajectory:
        """Returns the sample with all its tokens, however often it is aborted again."""
        while sample.finish_reason == ABORT:
            sampled = sample.sampled_ids
            if len(sampled) >= self._max_tokens:
                return replace(sample, finish_reason="length")
            is_inside_character = (await self._decode(sampled)).endswith(_UNFINISHED)
            if is_inside_character or self._may_be_inside_stop(sample.text):
                sample = await self._add_one_token(sample, is_inside_character)
            else:
                rest = await self._sample_after(sample, {"max_tokens": self._max_tokens - len(sampled)})
                sample = _join(sample, rest)
        return sample

    async def _add_one_token(self, sample: Trajectory, is_inside_character: bool) -> Trajectory:
        """Returns the sample with one more token. It counts as aborted again, unless that token ends it."""
        step = await self._sample_after(sample, {"max_tokens": 1, "stop": []})
        if is_inside_character:
            added = [] if step.finish_reason == "stop" else step.sampled_ids
            step = replace(step, text=await self._text_completed_by(sample.sampled_ids, added))
        longer = _join(sample, step)
        if step.finish_reason == "stop":
            return longer
        if len(longer.sampled_ids) > self._min_tokens:
            text = self._cut_at_stop(longer.text, len(sample.text))
            if text is not None:
                return replace(longer, text=text, finish_reason="stop")
        return replace(longer, finish_reason=ABORT)

    async def _sample_after(self, sample: Trajectory, changes: Sampling) -> Trajectory:
        """Makes one request whose prompt is the whole sample so far."""
        count = len(sample.sampled_ids)
        sampling = seeded(self._sampling, count) | changes
        sampling["min_tokens"] = min(max(0, self._min_tokens - count), changes["max_tokens"] or 0)
        # The prompt's logprobs came with the first part.
        sampling["extra_body"] = {**sampling.get("extra_body", {}), "prompt_logprobs": None}
        newest_version = max(filter(None, sample.versions))
        return await self._request(sample.token_ids, sampling, newest_version)

    async def _text_completed_by(self, sampled: Sequence[int], added: Sequence[int]) -> str:
        """Returns the text that was held back, with that of the added token, if they end on a character."""
        text = await self._decode([*sampled, *added])
        if text.endswith(_UNFINISHED):
            return ""
        while (shown := await self._decode(sampled)).endswith(_UNFINISHED):
            sampled = sampled[:-1]
        return text[len(shown) :]

    def _may_be_inside_stop(self, text: str) -> bool:
        return any(text.endswith(stop[:end]) for stop in self._stops for end in range(1, len(stop)))

    def _cut_at_stop(self, text: str, searched: int) -> str | None:
        """Returns the text up to a stop string that ends after the first `searched` characters, or None."""
        starts = {stop: text.find(stop, max(0, searched - len(stop) + 1)) for stop in self._stops}
        found = [(start + len(stop), start) for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        end, start = min(found)
        shows_stop = self._sampling.get("extra_body", {}).get("include_stop_str_in_output")
        return text[: end if shows_stop else start]


def _join(first: Trajectory, rest: Trajectory) -> Trajectory:
    """Returns `first` followed by what was sampled in `rest`, whose prompt is all of `first`."""
    added = rest.since(len(first.token_ids))
    return Trajectory(
        token_ids=first.token_ids + added.token_ids,
        loss_mask=first.loss_mask + added.loss_mask,
        logprobs=first.logprobs + added.logprobs,
        versions=first.versions + added.versions,
        text=first.text + rest.text,
        finish_reason=rest.finish_reason,
        metadata=_join_metadata(first.metadata, rest.metadata),
        oldest_version=min(filter(None, (first.oldest_version, rest.oldest_version))),
    )


def _join_metadata(first: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
    joined = rest | first
    if "top_logprobs" in first:
        joined["top_logprobs"] = first["top_logprobs"] + rest["top_logprobs"]
    if "routed_experts" in first and "routed_experts" in rest:
        # The later request routed the earlier tokens again, maybe under other weights than sampled them.
        earlier = first["routed_experts"]
        joined["routed_experts"] = np.concatenate([earlier, rest["routed_experts"][len(earlier) :]])
    return joined
