"""Writes a stream's groups into a queue and follows them there until the trainer has had them.

So the queue is a part of the stream: the trainer's reading paces it, a group that goes stale in the queue is
sampled again, and its saved state counts only the prompts whose groups the trainer has acknowledged.
"""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.failures import Failures
from rollout_fleet.client.rollouts.in_flight import InFlightGroup, InFlightGroups
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.threads import DaemonThreads
from rollout_fleet.queue import group_rows
from rollout_fleet.queue.backend import lock_deadline
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.handle import TrajectoryQueue
from rollout_fleet.queue.index import partitions, streams
from rollout_fleet.queue.messages import Progress, Source, Stage, Writer
from rollout_fleet.runtime import clock, randomness
from rollout_fleet.runtime.signal import Signal
from rollout_fleet.trajectories.trajectory import Group

log = logging.getLogger("rollout_fleet")

_REST_SECONDS, _LOOK_SECONDS = 0.005, 1
"""The least and the most time between two looks at the ledger."""
_LOCK_SECONDS = 10
"""How long a call that the event loop makes itself waits for the ledger's lock."""


@dataclass(frozen=True)
class Upstream:
    """The parts of a stream that its sink works with."""

    flights: InFlightGroups
    failures: Failures
    pacing: Pacing
    cursor: Cursor
    changes: Signal
    group_size: int


class QueueSink:
    """After an error it stands still, as a stream does that nobody reads, until `wait` has raised it."""

    def __init__(
        self, queue: TrajectoryQueue, stream: Upstream, *, epoch: int, with_rewards: bool | None
    ) -> None:
        if not isinstance(queue, TrajectoryQueue):
            raise TypeError(f"queue must be a TrajectoryQueue, not a {type(queue).__name__}.")
        loop, cursor = asyncio.get_running_loop(), stream.cursor
        self._connection, self._partition = queue._connection, queue._partition
        self._stream, self._flights, self._pacing = stream, stream.flights, stream.pacing
        self._with_rewards, self._max_staleness = with_rewards, stream.pacing.max_staleness
        self._writer = Writer(
            randomness.token_hex(16), cursor.name_for(cursor.rank), epoch, cursor.rank, cursor.world_size
        )
        self._error: Exception | None = None
        self._is_resting = False
        """Whether the readers have been told that all is written."""
        self._heard = self._last_return = 0
        """The numbers of the ledger's last news, and of the last that gave a group back."""
        self._told = self._pacing.published
        """The last published version that the ledger knows of."""
        self._stop = threading.Event()
        self._threads = DaemonThreads("rollout-fleet-sink")
        # Before the caller's first read, which must not find the partition as an earlier stream left it.
        self._flights.inherited = self._connection.backend.run(
            streams.join, self._partition, self._writer, cursor.resumed_names, self._min_version
        )
        self._pacing.follow(None, self._max_staleness)
        self._following, self._pouring = loop.create_task(self._follow()), loop.create_task(self._pour())
        self._pouring.add_done_callback(lambda _: stream.changes.notify())

    async def wait(self, timeout: float | None) -> bool:
        await self._stream.changes.until(lambda: self._error or self._has_ended, timeout)
        if error := self._error:
            self._error = None
            if not self._stop.is_set():
                self._call_now(partitions.note_writer, self._writer.name, False, None)
            self._stream.changes.notify()
            raise error
        return self._has_ended

    async def close(self) -> None:
        """The stream must have stopped. A write that is under way ends first."""
        self._stop.set()
        self._following.cancel()
        self._stream.changes.notify()
        await asyncio.wait([self._pouring, self._following])
        self._threads.close()

    def catch_up(self) -> None:
        """Learns at once what the trainer has taken and acknowledged."""
        if progress := self._call_now(*self._look()):
            self._note_progress(progress)

    def note_publish(self) -> None:
        """Tells the ledger at once of a new version, so that the trainer's next read gets no stale group."""
        if self._told != self._pacing.published and not self._stop.is_set():
            with contextlib.suppress(QueueError, TimeoutError), _briefly():  # the next look tries again
                backend = self._connection.backend
                backend.run(streams.note_publish, self._partition, self._writer.name, self._min_version)
                self._told = self._pacing.published

    @property
    def _min_version(self) -> int | None:
        return None if self._max_staleness is None else self._pacing.published - self._max_staleness

    @property
    def _has_ended(self) -> bool:
        may_go_stale = (
            self._pacing.is_paced and self._pacing.max_staleness is not None and self._flights.queued
        )
        return self._pouring.done() or (self._is_resting and not may_go_stale)

    async def _pour(self) -> None:
        flights, stream = self._flights, self._stream

        def has_work() -> bool:
            return not self._is_resting and bool(
                stream.failures or flights.is_drained or flights.next_to_queue()
            )

        while (
            await stream.changes.until(lambda: self._stop.is_set() or has_work()) and not self._stop.is_set()
        ):
            try:
                stream.failures.drop_seen()
                stream.failures.raise_next()
                if flight := flights.next_to_queue():
                    await self._write(flight)
                elif flights.is_drained:
                    await self._rest()
            except Exception as error:
                if not self._stop.is_set():
                    await self._stand_still(error)
            stream.changes.notify()
        await self._tell_readers(streams.leave, _describe(self._error) if self._error else None)

    async def _write(self, flight: InFlightGroup) -> None:
        group = self._flights.enqueue(flight)
        try:
            await self._threads.run(partial(self._write_rows, group))
        except Exception as error:
            self._flights.withdraw(flight)
            if not isinstance(error, TypeError | ValueError):
                self._flights.waiting.appendleft(flight.row)  # the queue was at fault, and not the group
                raise
            self._stream.failures.note_group(flight.row, error)

    def _write_rows(self, group: Group) -> None:
        source = Source(self._writer.name, self._stream.cursor.name_for(group.index), group.index)
        key = f"{source.stream}-{source.prompt}-{randomness.token_hex(4)}"  # a prompt may get several groups in turn
        for write, fields in group_rows.from_groups(self._partition, [group], [key], self._with_rewards):
            self._connection.write(
                replace(write, epoch=self._writer.epoch, source=source), fields, math.inf, self._stop
            )

    async def _rest(self) -> None:
        heard = self._heard
        rest = partial(self._connection.backend.run, streams.rest, self._writer.name, heard)
        self._is_resting = await self._threads.run(rest) and self._last_return <= heard
        if not self._is_resting:
            self.catch_up()

    async def _stand_still(self, error: Exception) -> None:
        log.error("The stream that writes to partition %r stopped: %r", self._partition, error)
        await self._tell_readers(partitions.note_writer, False, _describe(error))
        self._error = error
        self._stream.changes.notify()
        await self._stream.changes.until(lambda: not self._error or self._stop.is_set())

    async def _follow(self) -> None:
        while True:
            try:
                backend = self._connection.backend
                self.note_publish()
                progress = await self._threads.run(partial(backend.run, *self._look()))
                self._note_progress(progress)
                await asyncio.sleep(_REST_SECONDS)
                await self._threads.run(partial(backend.wait, progress.changes, _LOOK_SECONDS))
            except QueueError:
                # The stream's next write raises the error, so pacing must not keep it from writing.
                self._pacing.follow(None, self._max_staleness)
                self._stream.changes.notify()
                await asyncio.sleep(_LOOK_SECONDS)

    def _look(self) -> tuple[Any, ...]:
        return streams.follow, self._partition, self._writer, self._heard, self._stream.group_size

    def _note_progress(self, progress: Progress) -> None:
        for number, prompt, stage in progress.news:
            if number <= self._heard:
                continue
            self._heard = number
            self._flights.note_stage(prompt, stage, may_repeat=progress.is_open)
            if stage is Stage.RETURNED and progress.is_open:
                self._is_resting, self._last_return = False, number
            elif stage is Stage.RETURNED:
                log.warning("The trainer missed the group of prompt %d. A resume samples it again.", prompt)
        self._pacing.follow(progress.demand, self._max_staleness)
        self._stream.changes.notify()

    def _call_now(self, operation: Callable[..., Any], *arguments: object) -> Any:
        """Returns None if the queue is closed, deleted or locked."""
        with contextlib.suppress(QueueError, TimeoutError), _briefly():
            return self._connection.backend.run(operation, *arguments)
        return None

    async def _tell_readers(self, operation: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(QueueError):  # a queue that is closed has none
            backend = self._connection.backend
            await self._threads.run(partial(backend.run, operation, self._writer.name, *arguments))


def _briefly() -> contextlib.AbstractContextManager[None]:
    return lock_deadline(clock.monotonic() + _LOCK_SECONDS)


def _describe(error: Exception) -> str:
    return " ".join([ascii(error), *getattr(error, "__notes__", ())])
