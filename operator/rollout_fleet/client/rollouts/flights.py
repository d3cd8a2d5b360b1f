"""A stream's groups, from waiting to running to ready, and back if they go stale. Nothing here awaits."""

import asyncio
from collections import deque
from dataclasses import dataclass, replace

from rollout_fleet.client.errors import Fenced
from rollout_fleet.client.rollouts.cursor import Cursor
from rollout_fleet.client.rollouts.groups import TIMEOUT
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.source import Row
from rollout_fleet.trajectories.trajectory import Group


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
class Flight:
    row: Row
    oldest: int
    """The oldest version that it may run under, and once it has finished, the oldest that it did."""
    newest_start: int
    task: "asyncio.Task[None] | None" = None
    group: Group | None = None


class Flights:
    def __init__(self, pacing: Pacing, cursor: Cursor, epoch: int) -> None:
        self._pacing = pacing
        self._cursor = cursor
        self._epoch = epoch
        self.waiting: deque[Row] = deque()
        self.starting: set[Flight] = set()
        """Those of `running` whose requests are not in line yet."""
        self.running: set[Flight] = set()
        self.ready: list[Flight] = []
        self.stats = RolloutStats()

    def choose(self, size: int) -> list[Flight] | None:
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

    def hand_over(self, flights: list[Flight]) -> list[Group]:
        self.ready = [flight for flight in self.ready if flight not in flights]
        groups = []
        for flight in flights:
            assert flight.group
            self._cursor.finish(flight.row.index)
            groups.append(replace(flight.group, staleness=max(0, self._pacing.published - flight.oldest)))
        self._pacing.taken += len(groups)
        self.stats.delivered += len(groups)
        self.stats.delivered_tokens += sum(map(_sampled_tokens, groups))
        return groups

    def land(self, flight: Flight, group: Group, is_kept: bool) -> None:
        versions = [
            version for each in group for version in (each.oldest_version, *{*each.versions}) if version
        ]
        if (latest := max((version.epoch for version in versions), default=0)) > self._epoch:
            raise Fenced(f"This run has epoch {self._epoch}, but the fleet has moved on to epoch {latest}.")
        flight.oldest = min(versions).version if versions else self._pacing.published
        self.stats.timed_out_samples += sum(each.finish_reason == TIMEOUT for each in group)
        if not is_kept:
            self._cursor.finish(flight.row.index)
            self.stats.filtered += 1
            self.stats.wasted_tokens += _sampled_tokens(group)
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

    def _discard(self, flight: Flight) -> None:
        self.stats.stale += 1
        self.stats.wasted_tokens += _sampled_tokens(flight.group) if flight.group else 0
        self.waiting.appendleft(flight.row)

    def recall(self, flight: Flight) -> None:
        assert flight.task
        flight.task.cancel()
        self.running.discard(flight)
        self.starting.discard(flight)
        self._discard(flight)


def _sampled_tokens(group: Group) -> int:
    return sum(sum(trajectory.loss_mask) for trajectory in group)
