"""Writes a stream's groups into a queue as they finish, and tells the queue's readers how the stream ends."""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Awaitable, Callable
from dataclasses import replace
from uuid import uuid4

from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.protocol.signal import Signal
from rollout_fleet.trajectories.queue import group_rows
from rollout_fleet.trajectories.queue.errors import QueueError
from rollout_fleet.trajectories.queue.handle import TrajectoryQueue
from rollout_fleet.trajectories.queue.ledger import partitions
from rollout_fleet.trajectories.queue.messages import Writer
from rollout_fleet.trajectories.trajectory import Group

log = logging.getLogger("rollout_fleet")


class QueueSink:
    """After an error it stands still, as a stream does that nobody reads, until `wait` has raised it."""

    def __init__(
        self,
        queue: TrajectoryQueue,
        borrow: Callable[[int], Awaitable[list[Group]]],
        settle: Callable[[list[Group]], None],
        cursor: Cursor,
        *,
        epoch: int,
        rank: int,
        world_size: int,
        with_rewards: bool,
    ) -> None:
        if not isinstance(queue, TrajectoryQueue):
            raise TypeError(f"queue must be a TrajectoryQueue, not a {type(queue).__name__}.")
        loop = asyncio.get_running_loop()
        self._connection, self._partition = queue._connection, queue._partition
        self._borrow, self._settle = borrow, settle
        self._cursor, self._with_rewards = cursor, with_rewards
        self._writer = Writer(uuid4().hex, cursor.name_for(rank), epoch, rank, world_size)
        self._error: Exception | None = None
        self._stop = threading.Event()
        self._changes = Signal()
        # Before the caller's first read, which must not find the partition as an earlier stream left it.
        self._connection.desk.run(partitions.add_writer, self._partition, self._writer, cursor.names)
        self._task = loop.create_task(self._pour())
        self._task.add_done_callback(lambda _: self._changes.notify())

    async def wait(self, timeout: float | None) -> bool:
        await self._changes.until(lambda: self._error or self._task.done(), timeout)
        if error := self._error:
            if not self._stop.is_set():
                await self._tell_readers()
            self._error = None
            self._changes.notify()
            raise error
        return self._task.done()

    async def close(self) -> None:
        """The stream must have stopped. A write that is under way ends first, so that the state is true."""
        self._stop.set()
        self._changes.notify()
        await asyncio.wait([self._task])

    async def _pour(self) -> None:
        while not self._stop.is_set():
            try:
                if not (groups := await self._borrow(1)):
                    break
                await asyncio.to_thread(self._write, groups[0])
                self._settle(groups)
            except Exception as error:
                if not self._stop.is_set():
                    await self._stand_still(error)
        await self._tell_readers(is_done=True, failure=_describe(self._error) if self._error else None)

    def _write(self, group: Group) -> None:
        try:
            key = f"{self._cursor.name_for(group.index)}-{group.index}"
            write, fields = group_rows.from_groups(self._partition, [group], [key], self._with_rewards)
            self._connection.write(replace(write, epoch=self._writer.epoch), fields, math.inf, self._stop)
        except Exception as error:
            error.add_note(f"This was for prompt {group.index} of the stream.")
            raise

    async def _stand_still(self, error: Exception) -> None:
        log.error("The stream that writes to partition %r stopped: %r", self._partition, error)
        await self._tell_readers(failure=_describe(error))
        self._error = error
        self._changes.notify()
        await self._changes.until(lambda: not self._error or self._stop.is_set())

    async def _tell_readers(self, is_done: bool = False, failure: str | None = None) -> None:
        with contextlib.suppress(QueueError):  # a queue that is closed has none
            desk = self._connection.desk
            await asyncio.to_thread(desk.run, partitions.note_writer, self._writer.name, is_done, failure)


def _describe(error: Exception) -> str:
    return " ".join([ascii(error), *getattr(error, "__notes__", ())])
