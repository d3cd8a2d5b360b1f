"""The actor that runs a shared stream.

It takes groups from the stream only as ranks ask for them, so the stream learns the trainer's pace as usual.
They go through its queue, which gives them leases, and the stream's state is saved after them. A crash in
between samples their prompts again, and the queue then drops the repeats by their ids.
"""

import asyncio
import contextlib
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import Fenced
from rollout_fleet.client.fleet import AsyncFleet
from rollout_fleet.client.rollouts.groups import Recipe
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.source import Prompts
from rollout_fleet.client.rollouts.stream import AsyncRollouts
from rollout_fleet.integrations.ray.queue_actor import QueueActor
from rollout_fleet.trajectories.queue import group_rows
from rollout_fleet.trajectories.queue.connection import LEASE_SECONDS, Connection
from rollout_fleet.trajectories.queue.errors import QueueError
from rollout_fleet.trajectories.queue.handle import DEFAULT_PARTITION
from rollout_fleet.trajectories.queue.ledger import partitions, reading
from rollout_fleet.trajectories.queue.messages import Ask
from rollout_fleet.trajectories.trajectory import Group

STATE_FILE = "stream.json"


@dataclass(frozen=True)
class Plan:
    fleet: Mapping[str, Any]
    prompts: Prompts | Callable[[], Prompts]
    recipe: Recipe
    max_staleness: int | None


class StreamActor(QueueActor):
    def __init__(self, folder: str, plan: Plan) -> None:
        super().__init__(folder)
        self._plan = plan
        self._connection = Connection(self._desk, None, LEASE_SECONDS)
        self._state = self._desk.folder / STATE_FILE
        self._fleet: AsyncFleet | None = None
        self._stream: AsyncRollouts | None = None
        saved = json.loads(self._state.read_text()) if self._state.exists() else {}
        self._epoch: int = saved.get("epoch", 0)
        self._place: dict[str, Any] | None = saved.get("stream")
        self._supplying = asyncio.Lock()

    async def max_staleness(self) -> int | None:
        return self._plan.max_staleness

    async def supply(self, ask: Ask, version: WeightVersion, seconds: float) -> bool:
        """Tries for that long to have the reader's batch in the queue. False if the stream has ended."""
        if self._stream and version.epoch == self._epoch:
            self._stream._note_versions(version.version, 0)
        async with contextlib.AsyncExitStack() as turn:
            try:
                async with asyncio.timeout(seconds) as deadline:
                    await turn.enter_async_context(self._supplying)
                    deadline.reschedule(None)  # connecting and opening the prompts take what they take
                    await self._enter_epoch(version.epoch)
                    if self._desk.run(partitions.ending, ask.partition).is_finished:
                        return False
                    stream = await self._stream_for(version)
                    if not (wanted := self._desk.run(reading.shortfall, ask)):
                        return True
                    deadline.reschedule(asyncio.get_running_loop().time() + seconds)
                    groups = await stream._borrow(wanted)
            except TimeoutError:
                if deadline.expired():
                    return True
                raise
            await self._keep(stream, groups)
        return True

    async def end(self) -> None:
        if self._stream:
            await self._stream.close()
        if self._fleet:
            await self._fleet.close()
        self._state.unlink(missing_ok=True)
        await super().end()

    async def _enter_epoch(self, epoch: int) -> None:
        """A new epoch is a new run, whose stream goes on from the saved state."""
        if epoch < self._epoch:
            raise Fenced(f"This run has epoch {epoch}, but the stream has moved on to {self._epoch}.")
        if epoch > self._epoch:
            self._epoch, earlier, self._stream = epoch, self._stream, None
            self._save()
            if earlier:
                await earlier.close()

    async def _stream_for(self, version: WeightVersion) -> AsyncRollouts:
        if not self._stream:
            plan = self._plan
            self._fleet = self._fleet or await AsyncFleet.connect(**plan.fleet)
            self._stream = AsyncRollouts(
                await asyncio.to_thread(plan.prompts) if callable(plan.prompts) else plan.prompts,
                plan.recipe,
                Pacing(plan.max_staleness, version.version, version.version),
                self._fleet._sampler,
                epoch=version.epoch,
                rank=0,
                world_size=1,
                state=self._place,
            )
        self._stream._note_versions(version.version, 0)
        return self._stream

    async def _keep(self, stream: AsyncRollouts, groups: list[Group]) -> None:
        """A group that cannot be written stays unfinished in the state, and costs the others nothing."""
        errors = await asyncio.to_thread(self._write, groups)
        if not groups:
            self._desk.run(partitions.finish, DEFAULT_PARTITION)
        self._wake_waiters()
        stream._settle([group for group in groups if group.index not in errors])
        seen = [each.oldest_version for group in groups for each in group if each.oldest_version]
        stream._note_versions(0, max((each.version for each in seen), default=0))
        self._place = stream.state_dict()
        self._save()
        if errors:
            first = next(iter(errors.values()))
            first.add_note(f"The groups of these prompts of the stream were not written: {list(errors)}.")
            raise first

    def _save(self) -> None:
        draft = self._state.with_suffix(".new")
        draft.write_text(json.dumps({"epoch": self._epoch, "stream": self._place}))
        draft.replace(self._state)

    def _write(self, groups: list[Group]) -> dict[int, Exception]:
        """Returns errors by prompt. Nobody else adds rewards here, so a trajectory with none gets None."""
        errors: dict[int, Exception] = {}
        for group in groups:
            try:
                rows = group_rows.from_groups(DEFAULT_PARTITION, [group], [group.index], with_rewards=True)
                self._connection.write(*rows, math.inf)
            except (TypeError, ValueError, OSError, QueueError) as error:
                errors[group.index] = error
        return errors
