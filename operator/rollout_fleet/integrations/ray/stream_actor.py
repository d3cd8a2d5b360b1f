"""The actor that runs a shared stream, which writes into the actor's own queue.

The queue's ledger knows which prompts the ranks have had, and at which version. So after a restart the stream
goes on where it was, and for a trainer that resumes from a checkpoint it goes back.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import Fenced
from rollout_fleet.client.fleet import AsyncFleet
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.groups import GroupSpec
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.source import Prompts
from rollout_fleet.client.rollouts.stream import AsyncRollouts, State
from rollout_fleet.client.runs.fence import await_fence
from rollout_fleet.integrations.ray.queue_actor import QueueActor
from rollout_fleet.queue.connection import LEASE_SECONDS, Connection
from rollout_fleet.queue.handle import DEFAULT_PARTITION, TrajectoryQueue
from rollout_fleet.queue.index import streams
from rollout_fleet.runtime import clock, threads
from rollout_fleet.runtime.durable import write_durably

STATE_FILE = "stream.json"
_LOOK_SECONDS = 0.02


@dataclass(frozen=True)
class Plan:
    fleet: Mapping[str, Any]
    prompts: Prompts | Callable[[], Prompts]
    recipe: GroupSpec
    max_staleness: int | None


class StreamActor(QueueActor):
    def __init__(self, folder: str, plan: Plan) -> None:
        super().__init__(folder)
        self._plan = plan
        self._queue = TrajectoryQueue._over(Connection(self._backend, None, LEASE_SECONDS))
        self._file = self._backend.folder / STATE_FILE
        self._fleet: AsyncFleet | None = None
        self._stream: AsyncRollouts | None = None
        saved = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._epoch: int = saved.get("epoch", 0)
        self._saved: State = saved.get("stream") or Cursor(0, 1).state_dict()
        """The stream's state at some earlier time. The ledger knows what has been trained on since."""
        self._version = -1
        self._watch: asyncio.Task[None] | None = None
        self._supplying = asyncio.Lock()

    async def supply(self, version: WeightVersion, state: State | None) -> None:
        """Has the stream run for this version's trainer. Raises the error that has stopped it, if one has."""
        async with self._supplying:
            if version.epoch < self._epoch:
                raise Fenced(
                    f"This run has epoch {version.epoch}, but the stream has moved on to {self._epoch}."
                )
            if version.epoch > self._epoch:
                await self._enter_epoch(version, state)
            stream = self._stream = self._stream or await self._start(version)
            stream._note_version(version.version)
            if version.version > self._version:
                self._version = version.version
                self._save(stream.state_dict())
            await stream.wait(0)

    async def wait(self, changes: int, seconds: float) -> None:
        """The stream writes from its own threads and wakes nobody, so a wait looks at the ledger itself."""
        deadline = clock.monotonic() + seconds
        while self._backend.changes() == changes and (left := deadline - clock.monotonic()) > 0:
            await super().wait(changes, min(left, _LOOK_SECONDS))

    async def state_dict(self) -> dict[str, Any]:
        async with self._supplying:
            return self._stream.state_dict() if self._stream else self._restore().state_dict()

    async def end(self) -> None:
        await self._close_stream()
        if self._fleet:
            await self._fleet.close()
        self._file.unlink(missing_ok=True)
        await super().end()

    async def _enter_epoch(self, version: WeightVersion, state: State | None) -> None:
        """Goes back to the new run's checkpoint: its `state`, or else the version that it begins with.

        The epoch is saved last, so after a crash all of this is done again.
        """
        cursor = Cursor(0, 1)
        if state is not None:
            cursor.load(state)
        await self._close_stream()
        trained = self._backend.run(streams.trained, DEFAULT_PARTITION)
        if state is None:
            cursor = self._restore()
            cursor.forget({prompt for prompt, at in trained.items() if (at or 0) >= version.version})
        self._save(cursor.state_dict())
        self._backend.run(
            streams.rewind, DEFAULT_PARTITION, [each for each in trained if not cursor.had(each)]
        )
        self._epoch, self._version = version.epoch, -1
        self._save(self._saved)

    async def _start(self, version: WeightVersion) -> AsyncRollouts:
        plan = self._plan
        self._fleet = self._fleet or await AsyncFleet.connect(**plan.fleet)
        fleet = await self._fleet._resources.read() if self._fleet._kubernetes else None
        stream = AsyncRollouts(
            await threads.run(plan.prompts) if callable(plan.prompts) else plan.prompts,
            plan.recipe,
            Pacing(plan.max_staleness, version.version, version.version),
            self._fleet._sampler,
            epoch=version.epoch,
            rank=0,
            world_size=1,
            state=self._restore().state_dict(),
            queue=self._queue,
            with_rewards=True,  # no worker adds any here, so a trajectory without one gets None
        )
        if fleet:
            fence = await_fence(self._fleet._resources, fleet.metadata.uid, version.epoch)
            self._watch = asyncio.create_task(_pass_on(fence, stream))
        return stream

    async def _close_stream(self) -> None:
        if self._watch:
            self._watch.cancel()
        if stream := self._stream:
            self._stream = None
            await stream.close()
            self._save(stream.state_dict())

    def _restore(self) -> Cursor:
        cursor = Cursor(0, 1)
        cursor.load(self._saved)
        cursor.include(set(self._backend.run(streams.trained, DEFAULT_PARTITION)))
        return cursor

    def _save(self, state: State) -> None:
        self._saved = state
        write_durably(self._file, json.dumps({"epoch": self._epoch, "stream": state}).encode())


async def _pass_on(fence: Awaitable[Fenced], stream: AsyncRollouts) -> None:
    stream._note_fence(await fence)
