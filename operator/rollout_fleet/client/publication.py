"""One version on its way to the fleet."""

import asyncio
import logging

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import WeightSyncStatus
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.resources import FleetResources
from rollout_fleet.client.syncing import await_sync

log = logging.getLogger("rollout_fleet")


class AsyncPublication:
    """One version on its way to the fleet."""

    def __init__(
        self, version: WeightVersion, resources: FleetResources, posted: "asyncio.Task[str]"
    ) -> None:
        self.version = version
        self._resources = resources
        self._posted = posted
        self._awaited = False
        self._was_raised = False
        """By a stream, so that the next publish need not raise its error."""
        self._finished: asyncio.Task[WeightSyncStatus] | None = None

    async def wait(self, timeout: float | None = None) -> WeightSyncStatus:
        """Returns once every replica in rotation serves this version, or a newer one has overtaken it."""
        self._awaited, finished = True, self._follow()
        done, _ = await asyncio.wait([finished], timeout=timeout)
        if not done:
            self._awaited = False
            raise TimeoutError(f"Version {self.version} is not served yet. See `rollout-fleet status`.")
        if finished.cancelled():
            raise FleetError("The connection to the fleet was closed.")
        return finished.result()

    def _follow(self) -> "asyncio.Task[WeightSyncStatus]":
        """Rank 0 follows every sync. The others do only when asked, to spare the API server."""
        if self._finished is None:
            self._finished = asyncio.create_task(self._finish())
            self._finished.add_done_callback(self._warn_if_unheard)
        return self._finished

    async def _finish(self) -> WeightSyncStatus:
        return await await_sync(self._resources, await asyncio.shield(self._posted))

    def _warn_if_unheard(self, task: "asyncio.Task[WeightSyncStatus]") -> None:
        if not task.cancelled() and task.exception() and not self._awaited:
            log.error("Publishing version %s failed: %s", self.version, task.exception())
