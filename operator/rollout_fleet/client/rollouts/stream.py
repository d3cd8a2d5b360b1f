"""`AsyncRollouts`: starts groups as slots and staleness allow, and hands them over as they finish."""

import asyncio
import math
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import Fenced, FleetError
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.failures import Failures
from rollout_fleet.client.rollouts.groups import GroupMaker, GroupSpec
from rollout_fleet.client.rollouts.in_flight import InFlightGroup, InFlightGroups, RolloutStats
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.sink import QueueSink, Upstream
from rollout_fleet.client.rollouts.source import Prompts, PromptSource
from rollout_fleet.client.sampling.limiter import ConcurrencyLimiter
from rollout_fleet.client.sampling.sampler import Sampler
from rollout_fleet.protocol.http import Withheld, backlog_for
from rollout_fleet.queue.handle import TrajectoryQueue
from rollout_fleet.runtime.signal import Signal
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
        recipe: GroupSpec,
        pacing: Pacing,
        sampler: Sampler,
        *,
        epoch: int,
        rank: int,
        world_size: int,
        state: State | None = None,
        queue: TrajectoryQueue | None = None,
        with_rewards: bool | None = None,
    ) -> None:
        self._recipe, self._pacing, self._sampler = recipe, pacing, sampler
        self._epoch, self._world_size = epoch, world_size
        self._cursor = Cursor(rank, world_size)
        self._source = PromptSource(prompts, self._cursor)
        self._name = uuid.uuid4().hex[:12]
        self._changes = Signal()
        self._limiter = ConcurrencyLimiter(self._changes.notify)
        self._maker = GroupMaker(recipe, sampler, self._limiter)
        self._tasks: list[asyncio.Task[None]] = []
        self._taking = asyncio.Lock()
        self._is_closed = False
        self._flights = InFlightGroups(pacing, self._cursor, epoch)
        self._failures = Failures(self._flights, recipe.on_error)
        if state is not None:
            self._cursor.load(state)
        self._sink: QueueSink | None = None
        if queue is not None:
            upstream = Upstream(
                self._flights, self._failures, pacing, self._cursor, self._changes, recipe.group_size
            )
            self._sink = QueueSink(queue, upstream, epoch=epoch, with_rewards=with_rewards)
            self._start()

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
        """Plain data, which says which prompts the trainer has had. Save it after training on them."""
        if self._sink:
            self._sink.catch_up()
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
        """Nothing leaves the stream until the whole batch does, so an error or a cancellation loses none."""
        if self._sink:
            raise ValueError("This stream writes into a queue. Read its groups from there.")
        if size < 1:
            raise ValueError(f"A batch has 1 or more groups, but the size is {size}.")
        async with self._taking:
            self._pacing.wanted, self._pacing.batch = size, max(size, self._pacing.batch)
            self._start()
            self._failures.drop_seen()
            self._changes.notify()
            try:
                await self._changes.until(
                    lambda: self._failures or self._is_over or self._flights.choose(size)
                )
            finally:
                chosen, self._pacing.wanted = self._flights.choose(size), 0
            self._failures.raise_next()
            groups = [] if self._is_closed else self._flights.hand_over(chosen or self._flights.ready[:size])
            self._changes.notify()
            if not groups:
                await self._stop()
            return groups

    def _start(self) -> None:
        if not self._tasks and not self._is_closed:
            self._tasks = [asyncio.create_task(self._feed()), asyncio.create_task(self._watch_fleet())]

    @property
    def _is_over(self) -> bool:
        flights = self._flights
        return self._is_closed or (
            flights.is_source_exhausted and not flights.running and not flights.waiting
        )

    async def _feed(self) -> None:
        """Stays one prompt ahead, so that the end of the source is known without waiting for a seat."""
        reading = asyncio.create_task(self._read())
        try:
            while True:
                await self._changes.until(lambda: self._flights.waiting and self._may_start() is not None)
                version = self._may_start()
                assert version is not None
                flight = InFlightGroup(self._flights.waiting.popleft(), version, self._pacing.published)
                flight.task = asyncio.create_task(self._fly(flight))
                self._flights.running.add(flight)
                self._flights.starting.add(flight)
                self._changes.notify()
        finally:
            reading.cancel()

    async def _read(self) -> None:
        try:
            while row := await self._source.next_row():
                self._flights.admit(row)
                self._changes.notify()
                await self._changes.until(lambda: not self._flights.waiting)
        except Exception as error:
            self._failures.note_source(error)
        self._flights.is_source_exhausted = True
        self._changes.notify()

    def _may_start(self) -> int | None:
        """The oldest version that one more group may run under, if there is room for one."""
        flights, size, group_size = self._flights, self._limiter.size, self._recipe.group_size
        filling, samples = (
            math.ceil(size / group_size),
            self._maker.under_way + len(flights.starting) * group_size,
        )
        is_busy = self._limiter.has_queue or len(flights.starting) >= min(_STARTING, filling)
        if self._failures or is_busy or samples >= _SAMPLES_PER_SLOT * max(size, group_size):
            return None
        if len(flights.ready) >= max(filling, READY_BATCHES * self._pacing.batch):
            return None
        return self._pacing.start_under(flights.outstanding, _SAMPLES_PER_SLOT * filling)

    async def _fly(self, flight: InFlightGroup) -> None:
        def started() -> None:
            self._flights.starting.discard(flight)
            self._changes.notify()

        try:
            flight.group, is_kept = await self._maker.make(
                flight.row, WeightVersion(self._epoch, flight.oldest), started
            )
            self._flights.land(flight, flight.group, is_kept)
            self._failures.note_verdict(is_kept)
        except Exception as error:
            self._failures.note_group(flight.row, error)
        finally:
            self._flights.running.discard(flight)
            started()

    def _note_fence(self, error: Fenced) -> None:
        """Ends the stream's requests, and makes every later read raise the error."""
        if self._failures.fence or self._is_closed:
            return
        self._failures.fence = error
        for flight in self._flights.running:
            if flight.task:
                flight.task.cancel()
        self._changes.notify()

    def _note_publish(self, publication: AsyncPublication) -> None:
        self._advance(publication.version.version)

    def _note_version(self, published: int) -> None:
        """For a stream in another process than its run, which hears of no publication."""
        self._pacing.served = max(self._pacing.served, self._flights.newest_landed)
        if published > self._pacing.published:
            self._advance(published)

    def _advance(self, published: int) -> None:
        if self._sink and not self._is_closed:
            self._sink.catch_up()  # what the trainer took before this version counts for the last one
        self._flights.note_publish(published)
        if self._sink:
            self._sink.note_publish()
        self._changes.notify()

    def _note_ending(self, publication: AsyncPublication, error: BaseException | None, served: int) -> None:
        pacing, number = self._pacing, publication.version.version
        pacing.served = served
        if error and not self._is_closed:
            self._failures.note_publish(publication, error, was_waiting=pacing.wanted > 0)
        if error and number == pacing.published:
            pacing.published = served
            for flight in [flight for flight in self._flights.running if flight.oldest > served]:
                self._flights.recall(flight)
        self._changes.notify()

    def _withheld(self) -> Withheld:
        flights, size = self._flights, self._recipe.group_size
        outstanding, most = flights.outstanding, READY_BATCHES * self._pacing.batch
        allowed, stale = self._pacing.withheld(outstanding, most) if flights.waiting else (0, 0)
        return Withheld(self._name, self._limiter.queued + allowed * size, stale * size)

    async def _watch_fleet(self) -> None:
        """While no replica is in rotation the last size holds, and the gateway holds the requests."""
        loop, pause = asyncio.get_running_loop(), min(LOOK_SECONDS, (self._recipe.timeout or math.inf) / 8)
        while True:
            looked = loop.time()
            await asyncio.sleep(pause if self._limiter.size else 0)
            try:
                capacity = await self._sampler.gateway.capacity(self._withheld())
            except FleetError as error:
                self._failures.note_fleet(error)
                self._changes.notify()
                await asyncio.sleep(pause)
                continue
            slots = math.ceil(capacity.slots / self._world_size)
            self._limiter.resize(slots + backlog_for(slots) if slots else self._limiter.size or 1)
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
