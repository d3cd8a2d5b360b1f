"""One version on its way to the fleet."""

import asyncio
import logging

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import WeightSyncStatus
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.publish.syncing import PostedSync, await_outcome

log = logging.getLogger("rollout_fleet")


class AsyncPublication:
    """One version on its way to the fleet."""

    def __init__(self, version: WeightVersion, api: FleetApi, posted: "asyncio.Task[PostedSync]") -> None:
        self.version = version
        self._api = api
        self._posted = posted
        self._awaited = False
        """Whether the trainer has waited for its end, or is waiting now."""
        self._was_raised = False
        """Whether another call than `wait` has raised its error."""
        self._is_transfer = False
        """A direct transfer is not published until the trainer has finished it, and is then served."""
        self._finished: asyncio.Task[WeightSyncStatus] | None = None

    async def wait(self, timeout: float | None = None) -> WeightSyncStatus:
        """Returns once every replica in rotation serves this version, or a newer one has overtaken it."""
        self._awaited, finished = True, self._follow()
        try:
            await asyncio.wait([finished], timeout=timeout)
        finally:
            self._awaited = finished.done()
        if not finished.done():
            raise TimeoutError(f"Version {self.version} is not served yet. See `rollout-fleet status`.")
        if finished.cancelled():
            raise FleetError("The connection to the fleet was closed.")
        return finished.result()

    @property
    def _is_heard(self) -> bool:
        """Whether its error, if it has one, needs no further raising."""
        return self._awaited or self._was_raised

    @property
    def _error(self) -> BaseException | None:
        finished = self._finished
        return finished.exception() if finished and finished.done() and not finished.cancelled() else None

    def _follow(self) -> "asyncio.Task[WeightSyncStatus]":
        """Rank 0 follows every sync. The others do only when asked, to spare the API server."""
        if self._finished is None:
            self._finished = asyncio.create_task(self._finish())
            self._finished.add_done_callback(self._warn_if_unheard)
        return self._finished

    async def _finish(self) -> WeightSyncStatus:
        return await await_outcome(self._api, await asyncio.shield(self._posted))

    def _warn_if_unheard(self, task: "asyncio.Task[WeightSyncStatus]") -> None:
        if task.cancelled() and not self._awaited:
            log.warning("The client stopped before it knew whether version %s is served.", self.version)
        elif self._error and not self._awaited:
            log.error("Publishing version %s failed: %s", self.version, self._error)
