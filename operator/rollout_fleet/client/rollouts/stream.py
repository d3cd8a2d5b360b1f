"""`AsyncRollouts`: starts groups as slots and staleness allow, and hands them over as they finish."""

import asyncio
import math
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import Fenced, FleetError, Unavailable
from rollout_fleet.client.publication import AsyncPublication
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.flights import Flight, Flights, RolloutStats
from rollout_fleet.client.rollouts.groups import GroupMaker, Recipe
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.sink import QueueSink
from rollout_fleet.client.rollouts.source import Prompts, PromptSource, Row
from rollout_fleet.client.rollouts.turnstile import Turnstile
from rollout_fleet.client.sampler import Sampler
from rollout_fleet.protocol.http import Withheld, backlog_for
from rollout_fleet.protocol.signal import Signal
from rollout_fleet.trajectories.queue.handle import TrajectoryQueue
from rollout_fleet.trajectories.trajectory import Group

READY_BATCHES = 4
"""Generation stops when this many batches are waiting for the trainer."""
LOOK_SECONDS = 5
_SAMPLES_PER_SLOT = 4
"""Samples that wait for a tool or a reward hold no slot, so more than one for each slot may be under way."""
_STARTING = 16
"""Groups whose prompts are being encoded at once."""

State = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class AsyncRollouts:
    """Made by `AsyncRun.rollouts`. It starts when it is first read, or at once if it has a queue."""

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
        state: State | None = None,
        queue: TrajectoryQueue | None = None,
    ) -> None:
        self._recipe, self._pacing, self._sampler = recipe, pacing, sampler
        self._epoch, self._world_size = epoch, world_size
        self._cursor = Cursor(rank, world_size)
        self._source = PromptSource(prompts, self._cursor)
        self._name = uuid.uuid4().hex[:12]
        self._changes = Signal()
        self._turnstile = Turnstile(self._changes.notify)
        self._maker = GroupMaker(recipe, sampler, self._turnstile)
        self._errors: deque[BaseException] = deque()
        self._failed: dict[BaseException, tuple[AsyncPublication, bool]] = {}
        """The errors that are those of a publish, and whether the trainer was waiting here at the time."""
        self._tasks: list[asyncio.Task[None]] = []
        self._taking = asyncio.Lock()
        self._is_exhausted = self._is_closed = False
        self._flights = Flights(pacing, self._cursor, epoch)
        if state is not None:
            self._cursor.load(state)
        self._sink: QueueSink | None = None
        if queue is not None:
            self._sink = QueueSink(
                queue,
                self._borrow,
                self._settle,
                self._cursor,
                epoch=epoch,
                rank=rank,
                world_size=world_size,
                with_rewards=bool(recipe.reward or recipe.episode),
            )

    @property
    def stats(self) -> RolloutStats:
        return replace(self._flights.stats)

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

    def load_state_dict(self, state: State) -> None:
        """Takes this rank's state, or a list of all ranks' if their number has changed."""
        if self._sink:
            raise ValueError(
                "A stream with a queue starts at once, so give the state to rollouts(state=...)."
            )
        if self._tasks:
            raise ValueError("Load the state before the first group is asked for.")
        self._cursor.load(state)

    async def wait(self, timeout: float | None = None) -> bool:
        """Returns whether it ended in time. If an error has stopped it, that is raised, and it goes on."""
        if not self._sink:
            raise ValueError("Only a stream with a queue can be waited for. Iterate over this one.")
        return await self._sink.wait(timeout)

    async def close(self) -> None:
        """Ends its requests. The state stays as it is, so their prompts are not lost."""
        await self._stop()
        if self._sink:
            await self._sink.close()

    async def _stop(self) -> None:
        self._is_closed = True
        tasks = [*self._tasks, *(flight.task for flight in self._flights.running if flight.task)]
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
        if self._sink:
            raise ValueError("This stream writes into a queue. Read its groups from there.")
        return await self._hand_over(size)

    async def _borrow(self, size: int) -> list[Group]:
        """Their prompts stay unfinished in the state until they are settled."""
        groups = await self._hand_over(size)
        for group in groups:
            self._cursor.reopen(group.index)
        return groups

    def _settle(self, groups: list[Group]) -> None:
        for group in groups:
            self._cursor.finish(group.index)

    async def _hand_over(self, size: int) -> list[Group]:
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
                await self._changes.until(lambda: self._errors or self._is_over or self._flights.choose(size))
            finally:
                chosen, self._pacing.wanted = self._flights.choose(size), 0
            if self._errors:
                if failed := self._failed.pop(self._errors[0], None):
                    failed[0]._was_raised = True
                raise self._errors.popleft()
            groups = [] if self._is_closed else self._flights.hand_over(chosen or self._flights.ready[:size])
            self._changes.notify()
            if not groups:
                await self._stop()
            return groups

    def _drop_seen_failures(self) -> None:
        for error, (publication, was_waiting) in list(self._failed.items()):
            if publication._awaited and not was_waiting:
                del self._failed[error]
                self._errors.remove(error)

    @property
    def _is_over(self) -> bool:
        return self._is_closed or (
            self._is_exhausted and not self._flights.running and not self._flights.waiting
        )

    async def _feed(self) -> None:
        """Stays one prompt ahead, so that the end of the source is known without waiting for a seat."""
        reading = asyncio.create_task(self._read())
        try:
            while True:
                await self._changes.until(lambda: self._flights.waiting and self._may_start() is not None)
                version = self._may_start()
                assert version is not None
                flight = Flight(self._flights.waiting.popleft(), version, self._pacing.published)
                flight.task = asyncio.create_task(self._fly(flight))
                self._flights.running.add(flight)
                self._flights.starting.add(flight)
                self._changes.notify()
        finally:
            reading.cancel()

    async def _read(self) -> None:
        try:
            while row := await self._source.next_row():
                self._flights.waiting.append(row)
                self._changes.notify()
                await self._changes.until(lambda: not self._flights.waiting)
        except Exception as error:
            self._errors.append(error)
        self._is_exhausted = True
        self._changes.notify()

    def _may_start(self) -> int | None:
        """The oldest version that one more group may run under, if there is room for one."""
        flights, size, group_size = self._flights, self._turnstile.size, self._recipe.group_size
        filling, samples = (
            math.ceil(size / group_size),
            self._maker.under_way + len(flights.starting) * group_size,
        )
        is_busy = self._turnstile.has_queue or len(flights.starting) >= min(_STARTING, filling)
        if self._errors or is_busy or samples >= _SAMPLES_PER_SLOT * max(size, group_size):
            return None
        if len(flights.ready) >= max(filling, READY_BATCHES * self._pacing.batch):
            return None
        return self._pacing.start_under(
            len(flights.running) + len(flights.ready), _SAMPLES_PER_SLOT * filling
        )

    async def _fly(self, flight: Flight) -> None:
        def started() -> None:
            self._flights.starting.discard(flight)
            self._changes.notify()

        try:
            flight.group, is_kept = await self._maker.make(
                flight.row, WeightVersion(self._epoch, flight.oldest), started
            )
            self._flights.land(flight, flight.group, is_kept)
        except Exception as error:
            self._note_error(flight.row, error)
        finally:
            self._flights.running.discard(flight)
            started()

    def _note_error(self, row: Row, error: Exception) -> None:
        """The prompt stays unfinished in the state. It is tried again here only if the fleet was at fault."""
        error.add_note(f"This was for prompt {row.index} of the stream.")
        is_the_fleets = isinstance(error, Unavailable | Fenced)
        if is_the_fleets:
            self._flights.waiting.appendleft(row)
        if not (is_the_fleets and self._errors):
            self._errors.append(error)

    def _note_publish(self, publication: AsyncPublication) -> None:
        self._flights.note_publish(publication.version.version)
        self._changes.notify()

    def _note_versions(self, published: int, served: int) -> None:
        """For a stream in another process than its run, which hears of no publication."""
        if published > self._pacing.published:
            self._flights.note_publish(published)
        self._pacing.served = max(self._pacing.served, served)
        self._changes.notify()

    def _note_ending(self, publication: AsyncPublication, error: BaseException | None, served: int) -> None:
        pacing, number = self._pacing, publication.version.version
        pacing.served = served
        if error and self._tasks and not self._is_closed:
            self._errors.append(error)
            self._failed[error] = publication, pacing.wanted > 0
        if error and number == pacing.published:
            pacing.published = served
            for flight in [flight for flight in self._flights.running if flight.oldest > served]:
                self._flights.recall(flight)
        self._changes.notify()

    def _withheld(self) -> Withheld:
        flights, size = self._flights, self._recipe.group_size
        outstanding, most = len(flights.running) + len(flights.ready), READY_BATCHES * self._pacing.batch
        allowed, stale = self._pacing.withheld(outstanding, most) if flights.waiting else (0, 0)
        return Withheld(self._name, self._turnstile.queued + allowed * size, stale * size)

    async def _watch_fleet(self) -> None:
        """While no replica is in rotation the last size holds, and the gateway holds the requests."""
        loop, pause = asyncio.get_running_loop(), min(LOOK_SECONDS, (self._recipe.timeout or math.inf) / 8)
        while True:
            looked = loop.time()
            await asyncio.sleep(pause if self._turnstile.size else 0)
            try:
                capacity = await self._sampler.gateway.capacity(self._withheld())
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
