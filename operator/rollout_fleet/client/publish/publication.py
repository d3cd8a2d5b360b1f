"""`AsyncPublication`, which is one published version, and the log of all that a run has published."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, WeightSyncStatus
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import ConnectionClosed, Fenced
from rollout_fleet.client.publish.syncing import PostedSync, await_outcome

log = logging.getLogger("rollout_fleet")

_SPARE_SECONDS = 60
"""How much longer than its own deadlines a sync is waited for when a run closes."""


class AsyncPublication:
    """One version on its way to the fleet."""

    def __init__(self, version: WeightVersion, api: FleetApi, posted: "asyncio.Task[PostedSync]") -> None:
        self.version = version
        self._api = api
        self._posted = posted
        self._outcome: asyncio.Task[WeightSyncStatus] | None = None
        self._awaited = False
        """Whether the trainer has waited for its end, or is waiting now."""
        self._was_raised = False
        """Whether another call than `wait` has raised its error."""
        self._is_transfer = False
        """Whether it is a direct transfer, which no sample waits for since the trainer may not finish it."""

    async def wait(self, timeout: float | None = None) -> WeightSyncStatus:
        """Returns once every replica in rotation serves this version, or a newer one has overtaken it."""
        self._awaited = True
        outcome = self._follow()
        try:
            await asyncio.wait([outcome], timeout=timeout)
        finally:
            self._awaited = outcome.done()
        if not outcome.done():
            raise TimeoutError(f"Version {self.version} is not served yet. See `rollout-fleet status`.")
        if outcome.cancelled():
            raise ConnectionClosed
        return outcome.result()

    @property
    def _is_reported(self) -> bool:
        """Whether the trainer gets to see this version's error, if it has one, without a further raise."""
        return self._awaited or self._was_raised

    @property
    def _error(self) -> BaseException | None:
        if self._outcome and self._outcome.done() and not self._outcome.cancelled():
            return self._outcome.exception()
        return None

    def _follow(self) -> "asyncio.Task[WeightSyncStatus]":
        """Returns the task that waits for the sync to end, and starts it if need be.

        Rank 0 follows every sync. The other ranks do so only when asked, to spare the API server.
        """
        if self._outcome is None:
            self._outcome = asyncio.create_task(self._await_outcome())
            self._outcome.add_done_callback(self._log_unless_awaited)
        return self._outcome

    async def _await_outcome(self) -> WeightSyncStatus:
        return await await_outcome(self._api, await asyncio.shield(self._posted))

    def _log_unless_awaited(self, outcome: "asyncio.Task[WeightSyncStatus]") -> None:
        if outcome.cancelled() and not self._awaited:
            log.warning("The client stopped before it knew whether version %s is served.", self.version)
        elif self._error and not self._awaited:
            log.error("Publishing version %s failed: %s", self.version, self._error)


class PublicationLog:
    """What has become of one run's versions, and which failures the trainer has yet to see.

    Only the event loop may use it. `on_finished` is called for each followed version that ends.
    """

    def __init__(self, first_version: int, on_finished: Callable[[AsyncPublication], None]) -> None:
        self.served = first_version
        """The newest version that is known to be served."""
        self.highest = first_version
        """The highest version that was published, whatever became of it."""
        self.last: AsyncPublication | None = None
        self.last_failed: AsyncPublication | None = None
        self.unfinished: dict[AsyncPublication, asyncio.Task[WeightSyncStatus]] = {}
        """The versions that are being followed, each with the task that follows it."""
        self._unreported: list[AsyncPublication] = []
        self._on_finished = on_finished
        self._last_has_finished = False

    @property
    def pending(self) -> AsyncPublication | None:
        """The newest version above the served one that may still land."""
        candidates = list(self.unfinished)
        if self.last and not self._last_has_finished:
            candidates.append(self.last)
        may_land = (each for each in candidates if not (each._error or each._was_raised))
        newest = max(may_land, key=lambda each: each.version, default=None)
        return newest if newest and newest.version.version > self.served else None

    @property
    def min_version(self) -> int:
        """The oldest version that a sample may come from, if it is asked for now."""
        pending = self.pending
        return pending.version.version if pending and not pending._is_transfer else self.served

    def add(self, publication: AsyncPublication) -> None:
        self.last = publication
        self._last_has_finished = False
        self.highest = max(self.highest, publication.version.version)

    def follow(self, publication: AsyncPublication) -> None:
        """Has the log record how `publication` ends."""
        if publication not in self.unfinished:
            outcome = self.unfinished[publication] = publication._follow()
            outcome.add_done_callback(partial(self._record_outcome, publication))

    def take_unreported(self, *, ignore_fenced: bool = False) -> BaseException | None:
        """Returns one error for all the failures that no call has raised, and counts them as reported."""
        failed = [each for each in self._unreported if not each._is_reported]
        self._unreported.clear()
        errors = []
        for publication in failed:
            publication._awaited = publication._was_raised = True
            error = publication._error
            if error and not (ignore_fenced and isinstance(error, Fenced)):
                errors.append(error)
        for later in errors[1:]:
            errors[0].add_note(str(later))
        return errors[0] if errors else None

    async def await_posted(self) -> None:
        """Returns once the last version is stored and posted, or its failure is in the log."""
        last = self.last
        if last is None or self._last_has_finished:
            return
        await asyncio.wait([last._posted])
        has_failed = not last._posted.cancelled() and last._posted.exception() is not None
        if has_failed and not self._last_has_finished:
            self.follow(last)
            await asyncio.wait([last._follow()])

    async def await_outcomes(self, default_timeout: float) -> None:
        """Returns once the fleet has served or refused each version that nobody is waiting for."""
        for publication, outcome in list(self.unfinished.items()):
            if publication._is_reported:
                continue
            await asyncio.wait([publication._posted])
            timeout = default_timeout
            if not publication._posted.exception():
                timeout = publication._posted.result().spec.timeout_seconds or default_timeout
            # A sync has its timeout once to be proven, and once more to reach every replica.
            await asyncio.wait([outcome], timeout=2 * timeout + _SPARE_SECONDS)
            if not outcome.done():
                raise TimeoutError(
                    f"The fleet has neither served nor refused version {publication.version} in its time. "
                    "See `rollout-fleet status`."
                )

    def abandon_earlier(self) -> None:
        """Stops following all versions but the last, whose upload would otherwise wait for them to end.

        They may never end, if the fleet sleeps or the API server is down.
        """
        for publication, outcome in self.unfinished.items():
            if publication is not self.last:
                outcome.cancel()

    async def close(self) -> None:
        for outcome in self.unfinished.values():
            outcome.cancel()
        await asyncio.gather(*self.unfinished.values(), return_exceptions=True)

    def _record_outcome(
        self, publication: AsyncPublication, outcome: "asyncio.Task[WeightSyncStatus]"
    ) -> None:
        del self.unfinished[publication]
        if publication is self.last:
            self._last_has_finished = True
        if outcome.cancelled():
            return
        if outcome.exception():
            self.last_failed = publication
            self._unreported = [each for each in self._unreported if not each._is_reported]
            self._unreported.append(publication)
        elif outcome.result().phase is SyncPhase.COMPLETE:
            self.served = max(self.served, publication.version.version)
        self._on_finished(publication)
