"""Fills a fleet that has no store again, when all the pods that held its weights are lost."""

import asyncio
import logging
import threading
from collections.abc import Callable

import msgspec

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.publish.publisher import Publisher
from rollout_fleet.runtime import clock, threads

log = logging.getLogger("rollout_fleet")

_ROUND_SECONDS = 1
_RESEND_SECONDS = 30
"""How long the fleet's status has to show that an upload arrived, before another upload replaces it."""


class _RankState(msgspec.Struct):
    """What one rank tells the others in each round."""

    is_stopping: bool
    wanted: WeightVersion | None


class Refiller:
    """Uploads the fleet's target again from the run's copy, whatever the trainer is doing meanwhile.

    Each rank of a collective run holds only its share of that copy, and only rank 0 watches the fleet. So
    every rank has a thread for this, and the threads meet once in each round.

    `find_lost` returns the version that the fleet lacks, if it lacks one.
    """

    def __init__(self, publisher: Publisher, find_lost: Callable[[], WeightVersion | None]) -> None:
        self._publisher = publisher
        self._find_lost = find_lost
        self._stopping = threading.Event()
        self._next_resend = 0.0
        self._asked: WeightVersion | None = None
        self._resent: dict[WeightVersion, bool] = {}
        """Whether the last try at each version succeeded. All ranks have the same entries."""
        self._thread = threads.start(self._run, "rollout-fleet-refill", daemon=True)

    async def upload_again(self, version: WeightVersion) -> bool:
        """Resends a version that was lost before any replica had proven it, and returns whether it could.

        Any number of ranks may ask for the same version.
        """
        while version not in self._resent and self._thread.is_alive():
            self._asked = version
            await asyncio.sleep(_ROUND_SECONDS / 10)
        return self._resent.get(version, False)

    def close(self) -> None:
        """Blocks until an upload that is under way has ended. It ends the other ranks' rounds too."""
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        while True:
            self._stopping.wait(_ROUND_SECONDS)
            try:
                states = self._publisher.background_group.all_gather(self._own_state, _RankState)
            except FleetError:
                return  # a rank is gone, which the trainer's next collective call reports
            if any(each.is_stopping for each in states):
                return
            if wanted := next((each.wanted for each in states if each.wanted), None):
                self._resend(wanted)

    def _own_state(self) -> _RankState:
        asked = None if self._asked in self._resent else self._asked
        lost = self._find_lost() if clock.monotonic() >= self._next_resend else None
        return _RankState(self._stopping.is_set(), asked or lost)

    def _resend(self, version: WeightVersion) -> None:
        try:
            is_sent = self._publisher.resend(version)
            if is_sent is None:
                return  # a rank is busy with a copy, so the next round tries again
            outcome = "It was sent again." if is_sent else "This run has no copy either, so publish another."
        except FleetError as error:
            is_sent, outcome = False, f"Sending it again failed: {error}"
        log.warning("The fleet has lost version %s. %s", version, outcome)
        self._resent[version] = is_sent
        self._next_resend = clock.monotonic() + _RESEND_SECONDS
