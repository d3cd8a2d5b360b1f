"""Asks the fleet for tokens: one request for each sample, and for each turn of an episode."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Sized
from typing import TypeVar

import msgspec

from rollout_fleet.client.gateway import GatewayClient
from rollout_fleet.client.sampling import (
    Sampling,
    as_prompts,
    build_request,
    check_sampling,
    read_scores,
    read_trajectory,
)
from rollout_fleet.protocol import http
from rollout_fleet.trajectories.trajectory import Group, Prompt, Trajectory

T = TypeVar("T")

_FEW_SAMPLES = 8


class _Tokenized(msgspec.Struct):
    tokens: list[int]
    max_model_len: int


class Sampler:
    def __init__(self, gateway: GatewayClient) -> None:
        self.gateway = gateway
        self._max_model_len: int | None = None

    async def generate(
        self, prompts: Prompt | Iterable[Prompt], group_size: int, timeout: float | None, sampling: Sampling
    ) -> list[Group]:
        check_sampling(sampling, group_size)
        listed = as_prompts(prompts)

        async def sample(prompt: Prompt, number: int, headers: Mapping[str, str]) -> Trajectory:
            async with turns:
                return await self.sample(prompt, number, sampling, headers)

        async def sample_group(index: int, prompt: Prompt) -> Group:
            encoded = await self.encode(prompt, sampling) if isinstance(prompt[0], Mapping) else prompt
            headers = new_session() if group_size > 1 else {}
            samples = [tasks.create_task(sample(encoded, i, headers)) for i in range(group_size)]
            return Group(prompt=prompt, trajectories=await asyncio.gather(*samples), index=index)

        try:
            async with asyncio.timeout(timeout), asyncio.TaskGroup() as tasks:
                turns = asyncio.Semaphore(await self._share(len(listed) * group_size))
                groups = [tasks.create_task(sample_group(*each)) for each in enumerate(listed)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        except TimeoutError:
            raise TimeoutError(f"Generation did not finish in {timeout:g} s.") from None
        return [group.result() for group in groups]

    async def sample(
        self, prompt: Prompt, number: int, sampling: Sampling, headers: Mapping[str, str]
    ) -> Trajectory:
        """`number` is added to the seed."""
        if sampling.get("max_tokens") is None and not isinstance(prompt[0], Mapping):
            # With no cap, a completion would stop at 16 tokens.
            tokens = await self._tokenize({"prompt": prompt}) if isinstance(prompt, str) else prompt
            sampling = sampling | {"max_tokens": max(1, await self.room_after(tokens))}
        return read_trajectory(await self.gateway.generate(*build_request(prompt, number, sampling), headers))

    async def sample_each(self, prompts: Sequence[Prompt], call: int, sampling: Sampling) -> list[Trajectory]:
        """One sample of each. With a seed, each gets its own, derived from that, `call` and its place."""

        async def sample_one(place: int, prompt: Prompt) -> Trajectory:
            seed = sampling.get("seed")
            own = sampling if seed is None else sampling | {"seed": hash((seed, call, place))}
            return await self.sample(prompt, 0, own, {})

        return await self._for_each(prompts, sample_one)

    async def score(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """The model's logprob of each token, given those before it. A sequence's first token has 0."""

        async def score_one(_: int, tokens: Prompt) -> list[float]:
            body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
            return read_scores(await self.gateway.generate(http.COMPLETIONS_PATH, body), tokens)

        return await self._for_each(sequences, score_one)

    async def encode(self, prompt: Prompt, sampling: Sampling) -> Prompt:
        """As token ids, which the gateway can continue from. What may need more than those stays as it is."""
        if isinstance(prompt, str):
            return prompt if sampling.get("extra_body") else await self._tokenize({"prompt": prompt})
        messages = [each for each in prompt if isinstance(each, Mapping)]
        if not messages or sampling.get("extra_body") or not all(map(_is_text, messages)):
            return prompt
        return await self._tokenize(
            {"messages": messages, "chat_template_kwargs": sampling.get("chat_template_kwargs")}
        )

    async def encode_fragment(self, text: str) -> list[int]:
        return await self._tokenize({"prompt": text, "add_special_tokens": False})

    async def room_after(self, tokens: Sized) -> int:
        """How many more tokens the model's context takes."""
        if self._max_model_len is None:
            await self.encode_fragment(" ")
        return (self._max_model_len or 0) - len(tokens)

    async def _for_each(
        self, prompts: Sequence[Prompt], request: Callable[[int, Prompt], Awaitable[T]]
    ) -> list[T]:
        async def in_turn(place: int, prompt: Prompt) -> T:
            async with turns:
                return await request(place, prompt)

        listed, turns = as_prompts(prompts), asyncio.Semaphore(await self._share(len(prompts)))
        try:
            async with asyncio.TaskGroup() as tasks:
                results = [tasks.create_task(in_turn(*each)) for each in enumerate(listed)]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return [each.result() for each in results]

    async def _share(self, samples: int) -> int:
        """One call keeps the fleet full and no more, so that no other caller queues behind it."""
        slots = (await self.gateway.capacity()).slots if samples > _FEW_SAMPLES else 0
        return slots + http.backlog_for(slots) if slots else max(1, samples)

    async def _tokenize(self, body: Mapping[str, object]) -> list[int]:
        answer = msgspec.json.decode(await self.gateway.generate(http.TOKENIZE_PATH, body), type=_Tokenized)
        self._max_model_len = answer.max_model_len
        return answer.tokens


def new_session() -> dict[str, str]:
    return {http.SESSION_HEADER: uuid.uuid4().hex}


def _is_text(message: Mapping[str, object]) -> bool:
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return all(not isinstance(part, Mapping) or part.get("type", "text") == "text" for part in parts)
