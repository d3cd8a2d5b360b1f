"""Reads a trainer's prompts one at a time, however slowly they come."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.threads import DaemonThreads
from rollout_fleet.client.sampling.tables import rows_of
from rollout_fleet.trajectories.trajectory import Prompt

Prompts = Iterable[Prompt | Mapping[str, Any]] | AsyncIterable[Prompt | Mapping[str, Any]]

_END = object()


@dataclass(frozen=True)
class Row:
    index: int
    prompt: Any
    """As it was given. A bad one is an error of its group alone."""
    metadata: Mapping[str, Any]


class PromptSource:
    def __init__(self, prompts: Prompts, cursor: Cursor) -> None:
        self._prompts = prompts if isinstance(prompts, AsyncIterable) else rows_of(prompts)
        self._items: Iterator[object] | AsyncIterator[object] | None = None
        self._cursor = cursor
        # A data loader may block, and may expect always to be called on one thread.
        self._thread = DaemonThreads("rollout-fleet-prompts")

    async def next_row(self) -> Row | None:
        """The next that is this rank's and that the trainer has not had, or None at the end."""
        while (item := await self._next_item()) is not _END:
            prompt, metadata = _split(item)
            if (index := self._cursor.advance(_fingerprint(prompt))) is not None:
                return Row(index, prompt, metadata)
        self._cursor.end()
        return None

    def close(self) -> None:
        self._thread.close()

    async def _next_item(self) -> object:
        if isinstance(self._prompts, AsyncIterable):
            self._items = self._items or aiter(self._prompts)
            assert isinstance(self._items, AsyncIterator)
            return await anext(self._items, _END)
        return await self._thread.run(partial(self._read_blocking, self._prompts))

    def _read_blocking(self, prompts: Iterable[object]) -> object:
        if self._items is None:
            self._items = iter(prompts)
        assert isinstance(self._items, Iterator)
        return next(self._items, _END)


def _split(item: Any) -> tuple[object, Mapping[str, Any]]:
    """A dataset's row has its prompt under one of two names, and whatever else the reward needs."""
    key = (
        next((key for key in ("prompt", "messages") if key in item), None)
        if isinstance(item, Mapping)
        else None
    )
    prompt = item[key] if key else item
    others = {name: value for name, value in item.items() if name != key} if key else {}
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt, others


def _fingerprint(prompt: object) -> str:
    """Of its text and token ids. Other objects may print differently in each process."""

    def plain(value: object) -> object:
        if isinstance(value, Mapping):
            return sorted((str(name), repr(plain(each))) for name, each in value.items())
        if isinstance(value, list | tuple):
            return [each if type(each) is int else plain(each) for each in value]
        return int(value) if isinstance(value, Integral) else value if isinstance(value, str) else None

    return hashlib.blake2b(ascii(plain(prompt)).encode(), digest_size=8).hexdigest()
