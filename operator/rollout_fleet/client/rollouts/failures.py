"""The errors that a stream has yet to raise. While it has one, it starts no group."""

import logging
from collections import deque

from rollout_fleet.client.errors import Fenced, FleetError, Unavailable
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.rollouts.groups import OnError, SampleTimeout
from rollout_fleet.client.rollouts.in_flight import InFlightGroups
from rollout_fleet.client.rollouts.source import Row

log = logging.getLogger("rollout_fleet")

MAX_FILTERED_IN_A_ROW = 1000
"""The stream raises when `keep` has refused so many groups in a row, and warns at a tenth of that."""


class Failures:
    def __init__(self, flights: InFlightGroups, on_error: OnError) -> None:
        self._flights, self._on_error = flights, on_error
        self.fence: Fenced | None = None
        """Unlike the other errors, it is raised at every read."""
        self._errors: deque[BaseException] = deque()
        self._of_publishes: dict[BaseException, tuple[AsyncPublication, bool]] = {}
        """Each with its publication, and whether the trainer was waiting for the stream at the time."""
        self._filtered_in_a_row = 0

    def __bool__(self) -> bool:
        return bool(self.fence or self._errors)

    def raise_next(self) -> None:
        if self.fence:
            raise self.fence.with_traceback(None)
        if self._errors:
            if failed := self._of_publishes.pop(self._errors[0], None):
                failed[0]._was_raised = True
            raise self._errors.popleft()

    def drop_seen(self) -> None:
        """Forgets the failed publishes that the trainer has heard of through another call."""
        for error, (publication, was_waiting) in list(self._of_publishes.items()):
            if publication._was_raised or (publication._awaited and not was_waiting):
                del self._of_publishes[error]
                self._errors.remove(error)

    def note_source(self, error: Exception) -> None:
        self._errors.append(error)

    def note_fleet(self, error: FleetError) -> None:
        """Many requests fail at once for one cause, so this is kept only if no other error is."""
        if not self._errors:
            self._errors.append(error)

    def note_publish(self, publication: AsyncPublication, error: BaseException, was_waiting: bool) -> None:
        self._errors.append(error)
        self._of_publishes[error] = publication, was_waiting

    def note_group(self, row: Row, error: Exception) -> None:
        """The prompt stays unfinished in the state. It is tried again here only if the fleet was at fault."""
        error.add_note(f"This was for prompt {row.index} of the stream.")
        self._flights.stats.timed_out_samples += isinstance(error, SampleTimeout)
        if isinstance(error, Unavailable | Fenced):
            self._flights.waiting.appendleft(row)
            self.note_fleet(error)
        elif self._on_error == "skip":
            self._flights.stats.skipped += 1
            log.warning("The group of prompt %d is skipped: %r", row.index, error, exc_info=error)
        else:
            self._errors.append(error)

    def note_verdict(self, is_kept: bool) -> None:
        """Takes what `keep` said of a group."""
        count = self._filtered_in_a_row = 0 if is_kept else self._filtered_in_a_row + 1
        if count == MAX_FILTERED_IN_A_ROW // 10:
            log.warning("keep has refused the last %d groups, so the trainer gets none.", count)
        elif count and count % MAX_FILTERED_IN_A_ROW == 0:
            self._errors.append(
                ValueError(
                    f"keep has refused the last {count} groups. Check that it returns True for those to "
                    "train on, and that the rewards differ. Read on to keep trying."
                )
            )
