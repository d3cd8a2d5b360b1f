"""`AsyncRollouts`: starts groups as slots and staleness allow, and hands them over as they finish."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import Fenced, FleetError, Unavailable
from rollout_fleet.client.publication import AsyncPublication
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.groups import TIMEOUT, GroupMaker, Recipe
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.source import Prompts, PromptSource, Row
from rollout_fleet.client.rollouts.turnstile import Turnstile
from rollout_fleet.client.sampler import Sampler
from rollout_fleet.protocol.http import backlog_for
from rollout_fleet.protocol.signal import Signal
from rollout_fleet.trajectories.trajectory import Group

log = logging.getLogger("rollout_fleet")

READY_BATCHES = 4
"""Generation stops when this many batches are waiting for the trainer."""
LOOK_SECONDS = 5
_SAMPLES_PER_SLOT = 4
"""Samples that wait for a tool or a reward hold no slot, so more than one for each slot may be under way."""
_STARTING = 16
"""Groups whose prompts are being encoded at once."""


@dataclass
class RolloutStats:
    """Counts of groups, but for the last three."""

    delivered: int = 0
    filtered: int = 0
    stale: int = 0
    """Thrown away, and their prompts sampled again."""
    timed_out_samples: int = 0
    delivered_tokens: int = 0
    wasted_tokens: int = 0
    """Of groups that were filtered, or that finished and then were stale."""


@dataclass(eq=False)
class _Flight:
    row: Row
    oldest: int
    """The oldest version that it may run under, and once it has finished, the oldest that it did."""
    newest_start: int
    task: "asyncio.Task[None] | None" = None
    group: Group | None = None


class AsyncRollouts:
    """Made by `AsyncRun.rollouts`. It starts when it is first read."""

    def __init__(
        self,
        prompts: Prompts,
        recipe: Recipe,
        pacing: Pacing,
        sampler: Sampler,
        *,
        epoch: int,
        rank: int,
        world_size: int,
    ) -> None:
        self._recipe, self._pacing, self._sampler = recipe, pacing, sampler
        self._epoch, self._world_size = epoch, world_size
        self._cursor = Cursor(rank, world_size)
        self._source = PromptSource(prompts, self._cursor)
        self._changes = Signal()
        self._turnstile = Turnstile(self._changes.notify)
        self._maker = GroupMaker(recipe, sampler, self._turnstile)
        self._again: deque[Row] = deque()
        self._starting: set[_Flight] = set()
        self._running: set[_Flight] = set()
        self._ready: list[_Flight] = []
        self._errors: deque[BaseException] = deque()
        self._failed: dict[BaseException, tuple[AsyncPublication, bool]] = {}
        """The errors that are those of a publish, and whether the trainer was waiting here at the time."""
        self._tasks: list[asyncio.Task[None]] = []
        self._taking = asyncio.Lock()
        self._is_exhausted = self._is_closed = False
        self._stats = RolloutStats()

    @property
    def stats(self) -> RolloutStats:
        return replace(self._stats)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        return (await anext(self.batches(1)))[0]

    def batches(self, size: int) -> AsyncIterator[list[Group]]:
        """Lists of `size` groups. The last may be shorter."""
        return _Batches(partial(self._take, size))

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which says which prompts have been handed over. Save it after training on them."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Takes this rank's state, or a list of all ranks' if their number has changed."""
        if self._tasks:
            raise ValueError("Load the state before the first group is asked for.")
        self._cursor.load(state)

    async def close(self) -> None:
        """Ends its requests. The state stays as it is, so their prompts are not lost."""
        self._is_closed = True
        tasks = [*self._tasks, *(flight.task for flight in self._running if flight.task)]
        for task in tasks:
            task.cancel()
        self._changes.notify()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._source.close()
        self._maker.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _take(self, size: int) -> list[Group]:
        """Nothing leaves the stream until the whole batch does, so an error or a cancellation loses none."""
        if size < 1:
            raise ValueError(f"A batch has 1 or more groups, but the size is {size}.")
        async with self._taking:
            self._pacing.wanted, self._pacing.batch = size, max(size, self._pacing.batch)
            if not self._tasks and not self._is_closed:
                self._tasks = [asyncio.create_task(self._feed()), asyncio.create_task(self._watch_fleet())]
            self._drop_seen_failures()
            self._changes.notify()
            try:
                await self._changes.until(lambda: self._errors or self._is_over or self._choose(size))
            finally:
                chosen, self._pacing.wanted = self._choose(size), 0
            if self._errors:
                if failed := self._failed.pop(self._errors[0], None):
                    failed[0]._was_raised = True
                raise self._errors.popleft()
            groups = [] if self._is_closed else self._hand_over(chosen or self._ready[:size])
            if not groups:
                await self.close()
            return groups

    def _drop_seen_failures(self) -> None:
        for error, (publication, was_waiting) in list(self._failed.items()):
            if publication._awaited and not was_waiting:
                del self._failed[error]
                self._errors.remove(error)

    @property
    def _is_over(self) -> bool:
        return self._is_closed or (self._is_exhausted and not self._running and not self._again)

    def _choose(self, size: int) -> list[_Flight] | None:
        """In the order that they finished, but a group that is about to go stale keeps its seat."""
        if len(self._ready) < size:
            return None
        pacing, left = self._pacing, self._pacing.seats_left
        due = sum(pacing.is_due(flight.oldest) for flight in (*self._ready, *self._running))
        spare, chosen = size if left is None else left - due, []
        for flight in self._ready:
            if pacing.is_due(flight.oldest) or (spare := spare - 1) >= 0:
                chosen.append(flight)
        return chosen[:size] if len(chosen) >= size else None

    def _hand_over(self, flights: list[_Flight]) -> list[Group]:
        self._ready = [flight for flight in self._ready if flight not in flights]
        groups = []
        for flight in flights:
            assert flight.group
            self._cursor.finish(flight.row.index)
            groups.append(replace(flight.group, staleness=max(0, self._pacing.published - flight.oldest)))
        self._pacing.taken += len(groups)
        self._stats.delivered += len(groups)
        self._stats.delivered_tokens += sum(map(_sampled_tokens, groups))
        self._changes.notify()
        return groups

    async def _feed(self) -> None:
        """Stays one prompt ahead, so that the end of the source is known without waiting for a seat."""
        reading = asyncio.create_task(self._read())
        try:
            while True:
                await self._changes.until(lambda: self._again and self._may_start() is not None)
                version = self._may_start()
                assert version is not None
                flight = _Flight(self._again.popleft(), version, self._pacing.published)
                flight.task = asyncio.create_task(self._fly(flight))
                self._running.add(flight)
                self._starting.add(flight)
                self._changes.notify()
        finally:
            reading.cancel()

    async def _read(self) -> None:
        try:
            while row := await self._source.next_row():
                self._again.append(row)
                self._changes.notify()
                await self._changes.until(lambda: not self._again)
        except Exception as error:
            self._errors.append(error)
        self._is_exhausted = True
        self._changes.notify()

    def _may_start(self) -> int | None:
        size, group_size = self._turnstile.size, self._recipe.group_size
        filling = math.ceil(size / group_size)
        if self._errors or self._turnstile.has_queue or len(self._starting) >= min(_STARTING, filling):
            return None
        if self._maker.under_way + len(self._starting) * group_size >= _SAMPLES_PER_SLOT * max(
            size, group_size
        ):
            return None
        if len(self._ready) >= max(filling, READY_BATCHES * self._pacing.batch):
            return None
        return self._pacing.start_under(len(self._running) + len(self._ready), _SAMPLES_PER_SLOT * filling)

    async def _fly(self, flight: _Flight) -> None:
        def started() -> None:
            self._starting.discard(flight)
            self._changes.notify()

        try:
            flight.group, is_kept = await self._maker.make(
                flight.row, WeightVersion(self._epoch, flight.oldest), started
            )
            self._land(flight, flight.group, is_kept)
        except Exception as error:
            self._note_error(flight.row, error)
        finally:
            self._running.discard(flight)
            started()

    def _land(self, flight: _Flight, group: Group, is_kept: bool) -> None:
        versions = [
            version for each in group for version in (each.oldest_version, *{*each.versions}) if version
        ]
        if (latest := max((version.epoch for version in versions), default=0)) > self._epoch:
            raise Fenced(f"This run has epoch {self._epoch}, but the fleet has moved on to epoch {latest}.")
        flight.oldest = min(versions).version if versions else self._pacing.published
        self._stats.timed_out_samples += sum(each.finish_reason == TIMEOUT for each in group)
        if not is_kept:
            self._cursor.finish(flight.row.index)
            self._stats.filtered += 1
            self._stats.wasted_tokens += _sampled_tokens(group)
        elif self._pacing.is_stale(flight.oldest):
            self._discard(flight)
        else:
            self._ready.append(flight)

    def _note_error(self, row: Row, error: Exception) -> None:
        """The prompt stays unfinished in the state. It is tried again here only if the fleet was at fault."""
        error.add_note(f"This was for prompt {row.index} of the stream.")
        is_the_fleets = isinstance(error, Unavailable | Fenced)
        if is_the_fleets:
            self._again.appendleft(row)
        if not (is_the_fleets and self._errors):
            self._errors.append(error)

    def _discard(self, flight: _Flight) -> None:
        self._stats.stale += 1
        self._stats.wasted_tokens += _sampled_tokens(flight.group) if flight.group else 0
        self._again.appendleft(flight.row)

    def _recall(self, flight: _Flight) -> None:
        assert flight.task
        flight.task.cancel()
        self._running.discard(flight)
        self._starting.discard(flight)
        self._discard(flight)

    def _note_publish(self, publication: AsyncPublication) -> None:
        self._pacing.publish(publication.version.version)
        for flight in [flight for flight in self._running if self._pacing.is_stale(flight.newest_start)]:
            self._recall(flight)
        for flight in [flight for flight in self._ready if self._pacing.is_stale(flight.oldest)]:
            self._ready.remove(flight)
            self._discard(flight)
        self._changes.notify()

    def _note_ending(self, publication: AsyncPublication, error: BaseException | None, served: int) -> None:
        pacing, number = self._pacing, publication.version.version
        pacing.served = served
        if error and self._tasks and not self._is_closed:
            self._errors.append(error)
            self._failed[error] = publication, pacing.wanted > 0
        if error and number == pacing.published:
            pacing.published = served
            for flight in [flight for flight in self._running if flight.oldest > served]:
                self._recall(flight)
        self._changes.notify()

    async def _watch_fleet(self) -> None:
        """While no replica is in rotation the last size holds, and the gateway holds the requests."""
        loop, pause = asyncio.get_running_loop(), min(LOOK_SECONDS, (self._recipe.timeout or math.inf) / 8)
        while True:
            looked = loop.time()
            await asyncio.sleep(pause if self._turnstile.size else 0)
            try:
                capacity = await self._sampler.gateway.capacity()
            except FleetError as error:
                self._errors += () if self._errors else (error,)
                self._changes.notify()
                await asyncio.sleep(pause)
                continue
            slots = math.ceil(capacity.slots / self._world_size)
            self._turnstile.resize(slots + backlog_for(slots) if slots else self._turnstile.size or 1)
            is_serving = slots and not capacity.paused
            self._maker.age(min(loop.time() - looked, 2 * pause), self._pacing.served if is_serving else None)


class _Batches:
    """Unlike a generator, it can be read on after an error."""

    def __init__(self, take: Callable[[], Awaitable[list[Group]]]) -> None:
        self._take = take

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Group]:
        if groups := await self._take():
            return groups
        raise StopAsyncIteration


def _sampled_tokens(group: Group) -> int:
    return sum(sum(trajectory.loss_mask) for trajectory in group)
