"""Reads a trainer's prompts one at a time, however slowly they come."""

import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.daemon_threads import DaemonThreads
from rollout_fleet.client.sampling.tables import rows_of
from rollout_fleet.trajectories.trajectory import Prompt

Prompts = Iterable[Prompt | Mapping[str, Any]] | AsyncIterable[Prompt | Mapping[str, Any]]

_END = object()
_PROMPT_FIELDS = ("prompt", "messages")


@dataclass(frozen=True)
class Row:
    """A prompt, its position in the source, and the other fields of its dataset row."""

    index: int
    prompt: Any
    """It is not checked yet, so that a bad prompt is an error of its own group alone."""
    metadata: Mapping[str, Any]


class PromptSource:
    """Reads any iterable of prompts, blocking or async, without holding up the event loop."""

    def __init__(self, prompts: Prompts, cursor: Cursor) -> None:
        self._prompts = prompts if isinstance(prompts, AsyncIterable) else rows_of(prompts)
        self._items: Iterator[object] | AsyncIterator[object] | None = None
        self._cursor = cursor
        # A data loader may block, and may expect always to be called on one thread.
        self._thread = DaemonThreads("rollout-fleet-prompts")

    async def next_row(self) -> Row | None:
        """Returns the next prompt that is this rank's and is not consumed yet, or None at the end."""
        while (item := await self._next_item()) is not _END:
            prompt, metadata = _split(item)
            index = self._cursor.advance(_fingerprint(prompt))
            if index is not None:
                return Row(index, prompt, metadata)
        self._cursor.check_end()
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
    """Returns an item's prompt and, if the item is a dataset's row, its other fields."""
    prompt, others = item, {}
    if isinstance(item, Mapping) and (field := next((each for each in _PROMPT_FIELDS if each in item), None)):
        others = dict(item.items())
        prompt = others.pop(field)
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt, others


def _fingerprint(prompt: object) -> str:
    """Returns a hash of the prompt, by which a resumed stream notices that it was given other prompts."""
    return hashlib.blake2b(ascii(_text_and_tokens(prompt)).encode(), digest_size=8).hexdigest()


def _text_and_tokens(value: object) -> object:
    """Returns the value with None for all but text and integers, which print alike in every process."""
    if isinstance(value, Mapping):
        return sorted((str(name), repr(_text_and_tokens(each))) for name, each in value.items())
    if isinstance(value, list | tuple):
        return [each if type(each) is int else _text_and_tokens(each) for each in value]
    if isinstance(value, Integral):
        return int(value)
    return value if isinstance(value, str) else None
