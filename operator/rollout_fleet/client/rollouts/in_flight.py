"""A stream's groups, from waiting to running to ready, and back if they go stale. Nothing here awaits.

In a stream with a queue, a ready group goes on to queued, and stays there until the trainer has had it.
"""

import asyncio
from collections import deque
from dataclasses import dataclass, replace

from rollout_fleet.client.errors import Fenced
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.source import Row
from rollout_fleet.queue.messages import Stage
from rollout_fleet.trajectories.trajectory import Group


@dataclass
class RolloutStats:
    """Counts of groups, but for the last three."""

    delivered: int = 0
    filtered: int = 0
    stale: int = 0
    """Thrown away, and their prompts sampled again."""
    skipped: int = 0
    """Left out after an error, under `on_error="skip"`."""
    timed_out_samples: int = 0
    """The first to time out ends its group, so a group counts once."""
    delivered_tokens: int = 0
    wasted_tokens: int = 0
    """Of groups that were filtered, or that finished and then were stale."""


@dataclass(eq=False)
class InFlightGroup:
    row: Row
    oldest: int
    """The oldest version that it may run under, and once it has finished, the oldest that it did."""
    newest_start: int
    task: "asyncio.Task[None] | None" = None
    group: Group | None = None
    """Only while it is ready."""
    tokens: int = 0
    """How many were sampled, once it has finished."""


class InFlightGroups:
    def __init__(self, pacing: Pacing, cursor: Cursor, epoch: int) -> None:
        self._pacing = pacing
        self._cursor = cursor
        self._epoch = epoch
        self.waiting: deque[Row] = deque()
        self.starting: set[InFlightGroup] = set()
        """Those of `running` whose requests are not in line yet."""
        self.running: set[InFlightGroup] = set()
        self.ready: list[InFlightGroup] = []
        self.queued: dict[int, InFlightGroup] = {}
        """By their prompts' indices."""
        self._seated: set[int] = set()
        """Those of `queued` that the trainer has not taken yet."""
        self._presumed: dict[int, InFlightGroup] = {}
        """Those that count as trained on, but are queued again if another task proves to be the trainer."""
        self.inherited: dict[int, Stage] = {}
        """Prompts that a resumed stream left in the queue, and that this one has not read yet."""
        self.is_source_exhausted = False
        self.stats = RolloutStats()
        self.newest_landed = 0
        """The latest version that a whole group has run under."""

    @property
    def outstanding(self) -> int:
        """The groups that have started and that the trainer has not taken."""
        return len(self.running) + len(self.ready) + len(self._seated)

    @property
    def is_drained(self) -> bool:
        return self.is_source_exhausted and not (self.waiting or self.running or self.ready)

    def admit(self, row: Row) -> None:
        """Takes the source's next prompt."""
        stage = self.inherited.pop(row.index, Stage.RETURNED)
        if stage is Stage.RETURNED:
            self.waiting.append(row)
        elif stage is Stage.TRAINED:
            self._cursor.finish(row.index)
        else:
            self._add_queued(InFlightGroup(row, self._pacing.published, self._pacing.published))
            self._move(row.index, stage)

    def choose(self, size: int) -> list[InFlightGroup] | None:
        """In the order that they finished, but a group that is about to go stale keeps its seat."""
        if len(self.ready) < size:
            return None
        pacing, left = self._pacing, self._pacing.seats_left
        due = sum(pacing.is_due(flight.oldest) for flight in (*self.ready, *self.running))
        spare, chosen = size if left is None else left - due, []
        for flight in self.ready:
            if pacing.is_due(flight.oldest) or (spare := spare - 1) >= 0:
                chosen.append(flight)
        return chosen[:size] if len(chosen) >= size else None

    def hand_over(self, flights: list[InFlightGroup]) -> list[Group]:
        self.ready = [flight for flight in self.ready if flight not in flights]
        groups = []
        for flight in flights:
            assert flight.group
            self._cursor.finish(flight.row.index)
            groups.append(replace(flight.group, staleness=max(0, self._pacing.published - flight.oldest)))
        self._pacing.taken += len(groups)
        self.stats.delivered += len(groups)
        self.stats.delivered_tokens += sum(flight.tokens for flight in flights)
        return groups

    def next_to_queue(self) -> InFlightGroup | None:
        """A queue hands groups over in order, so a group that is about to go stale keeps its seat here."""
        pacing, left = self._pacing, self._pacing.seats_left
        if not (self.ready and pacing.is_paced):
            return next(iter(self.ready), None)
        if due := next((flight for flight in self.ready if pacing.is_due(flight.oldest)), None):
            return due
        kept = sum(pacing.is_due(flight.oldest) for flight in self.running)
        return self.ready[0] if left is None or not kept or len(self._seated) + kept < left else None

    def enqueue(self, flight: InFlightGroup) -> Group:
        """Returns the ready flight's group, which the caller writes into the queue."""
        group, flight.group = flight.group, None
        assert group
        self.ready.remove(flight)
        self._add_queued(flight)
        return group

    def withdraw(self, flight: InFlightGroup) -> None:
        """Takes back a group that was to be delivered through the queue."""
        if self.queued.pop(flight.row.index, None):
            self._seated.discard(flight.row.index)
            self.stats.delivered -= 1
            self.stats.delivered_tokens -= flight.tokens

    def note_stage(self, index: int, stage: Stage, *, may_repeat: bool) -> None:
        """Follows a group in the queue. A prompt that may not be repeated stays unfinished in the state."""
        if presumed := self._presumed.pop(index, None):
            self.queued[index] = presumed
            self._cursor.reopen(index)
        if (flight := self.queued.get(index)) is None:
            if index in self.inherited:
                self.inherited[index] = stage
        elif stage is Stage.RETURNED:
            self.withdraw(flight)
            self._discard(flight, may_repeat)
        else:
            seated = len(self._seated)
            self._move(index, stage)
            self._pacing.taken = max(0, self._pacing.taken + seated - len(self._seated))

    def _move(self, index: int, stage: Stage) -> None:
        if stage is Stage.WAITING:
            self._seated.add(index)
        else:
            self._seated.discard(index)
        if stage is Stage.PRESUMED:
            self._presumed[index] = self.queued[index]
        if stage in (Stage.PRESUMED, Stage.TRAINED):
            del self.queued[index]
            self._cursor.finish(index)

    def _add_queued(self, flight: InFlightGroup) -> None:
        self.queued[flight.row.index] = flight
        self._seated.add(flight.row.index)
        self.stats.delivered += 1
        self.stats.delivered_tokens += flight.tokens

    def land(self, flight: InFlightGroup, group: Group, is_kept: bool) -> None:
        versions = [
            version for each in group for version in (each.oldest_version, *{*each.versions}) if version
        ]
        if (latest := max((version.epoch for version in versions), default=0)) > self._epoch:
            raise Fenced(f"This run has epoch {self._epoch}, but the fleet has moved on to epoch {latest}.")
        flight.oldest = min(versions).version if versions else self._pacing.published
        flight.tokens = sum(sum(trajectory.loss_mask) for trajectory in group)
        self.newest_landed = max(self.newest_landed, flight.oldest if versions else 0)
        if not is_kept:
            self._cursor.finish(flight.row.index)
            self.stats.filtered += 1
            self.stats.wasted_tokens += flight.tokens
        elif self._pacing.is_stale(flight.oldest):
            self._discard(flight)
        else:
            self.ready.append(flight)

    def note_publish(self, number: int) -> None:
        self._pacing.publish(number)
        for flight in [flight for flight in self.running if self._pacing.is_stale(flight.newest_start)]:
            self.recall(flight)
        for flight in [flight for flight in self.ready if self._pacing.is_stale(flight.oldest)]:
            self.ready.remove(flight)
            self._discard(flight)

    def _discard(self, flight: InFlightGroup, may_repeat: bool = True) -> None:
        self.stats.stale += 1
        self.stats.wasted_tokens += flight.tokens
        if may_repeat:
            self.waiting.appendleft(flight.row)

    def recall(self, flight: InFlightGroup) -> None:
        assert flight.task
        flight.task.cancel()
        self.running.discard(flight)
        self.starting.discard(flight)
        self._discard(flight)
