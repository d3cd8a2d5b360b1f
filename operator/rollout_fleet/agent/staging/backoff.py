"""Spaces out the tries at something that keeps failing."""

from collections.abc import Hashable

from rollout_fleet.runtime import clock, randomness


class Backoff:
    """A schedule of tries, for a loop that has other work meanwhile and so cannot sleep between them.

    The waits double, and each is shortened at random so that replicas do not try in step.
    """

    def __init__(self, first_seconds: float, max_seconds: float) -> None:
        self._first_seconds = first_seconds
        self._max_seconds = max_seconds
        self.reset()

    def reset(self) -> None:
        self._task: Hashable = None
        self._seconds = self._first_seconds
        self._due: float | None = 0
        """When the next try is due, or None if one was just made and its wait has not begun."""

    def is_due(self, task: Hashable) -> bool:
        """Returns True when the caller should try `task` again. A task other than the last is due at once.

        A wait begins with the first call after a try, so the time that the try took does not count.
        """
        now = clock.monotonic()
        if task != self._task:
            self.reset()
            self._task = task
        if self._due is None:
            self._seconds = min(2 * self._seconds, self._max_seconds)
            self._due = now + self._seconds * randomness.source().uniform(0.5, 1)
        if now < self._due:
            return False
        self._due = None
        return True
