"""Decides when a group may start, so that the trainer will take it before it is too stale.

Each version has a quota: the number of groups that the trainer takes before it publishes the next. The stream
learns that number by watching the trainer. A group starts only if it fits, with all that are ahead of it,
into the quotas of the versions for which its weights are fresh enough. Nothing here does I/O.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from rollout_fleet.queue.messages import TrainerDemand


class HeldBack(NamedTuple):
    """The groups that a stream would like to have running, by what holds them back."""

    by_slots: int = 0
    by_staleness: int = 0


@dataclass
class Pacing:
    """What a stream knows of its trainer's pace. Versions are numbers within the run's epoch."""

    max_staleness: int | None
    published: int
    """The last version that the trainer has published."""
    served: int
    """The last version that the fleet is known to serve."""
    batch_size: int = 0
    """The most groups that the trainer has asked for at once."""
    wanted: int = 0
    """The number of groups that the trainer is waiting for now."""
    taken: int = 0
    """The number of groups that the trainer has taken since its last publish."""
    last_quota: int | None = None
    """The number of groups that it took between two publishes, the last time that it took any."""
    stride: int = 1
    """The difference between its last two version numbers."""
    is_idle: bool = False
    """Whether a whole version has passed with nothing taken, as for a stream that was dropped unclosed."""
    is_paced: bool = True
    """False while the stream writes into a queue that no trainer reads."""
    min_version: int = 0
    """The oldest version that the trainer's reads from a queue admit."""

    def follow(self, demand: TrainerDemand | None, max_staleness: int | None) -> None:
        """Takes the pace from the trainer that reads a queue. The stricter of their two limits applies."""
        self.is_paced = demand is not None
        demand = demand or TrainerDemand(batch_size=0, wanted=0, max_staleness=None, min_version=None)
        self.batch_size = max(self.batch_size, demand.batch_size)
        self.wanted = demand.wanted
        self.min_version = demand.min_version or 0
        limits = [limit for limit in (max_staleness, demand.max_staleness) if limit is not None]
        self.max_staleness = min(limits, default=None)

    def publish(self, version: int) -> None:
        """Learns from a publish how many groups the trainer takes for each, and how it numbers them."""
        if version > self.published:
            self.stride = version - self.published
        self.published = version
        self.is_idle = not self.taken
        self.last_quota = self.taken or self.last_quota
        self.taken = 0

    def version_to_start_under(self, outstanding: int, default_limit: int) -> int | None:
        """Returns the oldest version that one more group may run under, or None if the group must wait.

        The version that is served comes first, since a group need not wait for that. Until the quota is
        known, `default_limit` groups may be outstanding.
        """
        if self._is_dormant:
            return None
        for version in (min(self.served, self.published), self.published):
            limit = self._outstanding_limit(version)
            is_fresh = version >= self.min_version and not self.is_stale(version)
            if is_fresh and outstanding < (default_limit if limit is None else limit):
                return version
        return None

    def held_back(self, outstanding: int, most: int) -> HeldBack:
        """Returns how many groups may start now, up to `most` outstanding, or else after the next publish."""
        if self._is_dormant:
            return HeldBack()
        limit = self._outstanding_limit(self.published)
        if limit is not None:
            if outstanding >= limit:
                return HeldBack(by_staleness=self._quota or 0)
            most = int(min(most, limit))
        return HeldBack(by_slots=max(0, most - outstanding))

    def is_stale(self, oldest: int) -> bool:
        """Returns whether a group with this oldest version is over the staleness limit."""
        return self.max_staleness is not None and self.published - oldest > self.max_staleness

    def is_due(self, oldest: int) -> bool:
        """Returns whether the next publish is likely to make a group with this oldest version stale."""
        return self.is_stale(oldest - self.stride)

    @property
    def quota_left(self) -> int | None:
        """The number of groups that the trainer will take before its next publish, if that is known.

        It is never less than the trainer is waiting for, so a wrong guess cannot cause a deadlock.
        """
        quota = self._quota
        if quota is None:
            return None
        # A trainer that takes single groups past its usual number may want any number more.
        overrun = self.taken - quota if self.batch_size <= 1 else 0
        return max(quota - self.taken, self.wanted, overrun)

    @property
    def _quota(self) -> int | None:
        """The groups for each version. Before the first publish, that is taken to be one batch."""
        return self.last_quota or (self.batch_size if self.batch_size > 1 else None)

    @property
    def _is_dormant(self) -> bool:
        return self.is_paced and self.is_idle and not (self.wanted or self.taken)

    def _outstanding_limit(self, version: int) -> float | None:
        """Returns how many groups the trainer will take before this version is stale, if that is known."""
        if self.max_staleness is None or not self.is_paced:
            return math.inf
        left = self.quota_left
        if left is None:
            return None
        later_versions = max(0, version + self.max_staleness - self.published) // self.stride
        return left + later_versions * (self._quota or 0)
