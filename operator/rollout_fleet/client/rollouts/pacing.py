"""Decides when a group may start, so that the trainer will take it before it is too stale.

A version has so many seats: the groups that the trainer takes before it publishes the next. That number is
learned by watching. A group starts only if there is a seat for it, and for all that are ahead of it, before
its weights grow too old. Nothing here does I/O.
"""

from dataclasses import dataclass

from rollout_fleet.queue.messages import TrainerDemand


@dataclass
class Pacing:
    max_staleness: int | None
    published: int
    served: int
    batch: int = 0
    """The most groups that the trainer has taken at once."""
    wanted: int = 0
    """The groups that it is waiting for now."""
    taken: int = 0
    """Since the last publish."""
    seats: int | None = None
    """What it took between its last two publishes."""
    stride: int = 1
    """How far apart the numbers of those two were."""
    is_idle: bool = False
    """Whether a whole version has passed with nothing taken, as for a stream that was dropped unclosed."""
    is_paced: bool = True
    """False while the stream writes into a queue that no trainer reads."""
    min_version: int = 0
    """The oldest that the trainer's reads from a queue admit."""

    def follow(self, demand: TrainerDemand | None, max_staleness: int | None) -> None:
        """Takes the pace from the trainer that reads a queue. Its own limit counts too, if it is stricter."""
        self.is_paced = demand is not None
        batch, self.wanted, stricter, min_version = demand or (0, 0, None, None)
        self.batch, self.min_version = max(self.batch, batch), min_version or 0
        self.max_staleness = min(
            (each for each in (max_staleness, stricter) if each is not None), default=None
        )

    def publish(self, number: int) -> None:
        if number > self.published:
            self.stride = number - self.published
        self.is_idle = not self.taken
        self.published, self.seats, self.taken = number, self.taken or self.seats, 0

    def start_under(self, outstanding: int, unpaced: int) -> int | None:
        """The oldest version that one more group may run under, or None if it must wait.

        Until the trainer's pace shows, `unpaced` groups may be out.
        """
        if self._is_dormant:
            return None
        for version in (min(self.served, self.published), self.published):
            seats = self._seats_for(version)
            is_fresh = version >= self.min_version and not self.is_stale(version)
            if is_fresh and outstanding < (unpaced if seats is None else seats):
                return version
        return None

    def withheld(self, outstanding: int, most: int) -> tuple[int, int]:
        """The groups that may start now, of `most` in all. If none may, those that the next version lets."""
        if self._is_dormant:
            return 0, 0
        seats = self._seats_for(self.published)
        if seats is not None and outstanding >= seats:
            return 0, self._per_version or 0
        return max(0, int(min(most, most if seats is None else seats)) - outstanding), 0

    def is_stale(self, oldest: int) -> bool:
        return self.max_staleness is not None and self.published - oldest > self.max_staleness

    def is_due(self, oldest: int) -> bool:
        """Whether the next publish is likely to make it stale."""
        return self.max_staleness is not None and self.published + self.stride - oldest > self.max_staleness

    @property
    def seats_left(self) -> int | None:
        """Before the next publish. A trainer that waits always has its seats, so nothing can deadlock."""
        if (seats := self._per_version) is None:
            return None
        # One that takes single groups past its usual number may want any number more.
        overrun = self.taken - seats if self.batch <= 1 else 0
        return max(seats - self.taken, self.wanted, overrun)

    @property
    def _is_dormant(self) -> bool:
        return self.is_paced and self.is_idle and not (self.wanted or self.taken)

    @property
    def _per_version(self) -> int | None:
        return self.seats or (self.batch if self.batch > 1 else None)

    def _seats_for(self, version: int) -> float | None:
        if self.max_staleness is None or not self.is_paced:
            return float("inf")
        if (left := self.seats_left) is None:
            return None
        later_versions = max(0, version + self.max_staleness - self.published) // self.stride
        return left + later_versions * (self._per_version or 0)
