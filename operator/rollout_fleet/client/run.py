"""A trainer's hold on one epoch of a fleet."""

import asyncio
import logging
from pathlib import Path
from typing import Unpack

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import WeightSyncStatus
from rollout_fleet.client.errors import Fenced, FleetError, Unavailable
from rollout_fleet.client.publisher import Publisher
from rollout_fleet.client.resources import FleetResources
from rollout_fleet.client.snapshot import Weights, take_snapshot
from rollout_fleet.client.syncing import SyncOptions, await_sync, build_sync_spec, check_sync
from rollout_fleet.weights.store import Contents, reserve_epoch

log = logging.getLogger("rollout_fleet")


class AsyncPublication:
    """One version on its way to the fleet."""

    def __init__(
        self, version: WeightVersion, resources: FleetResources, posted: "asyncio.Task[str]"
    ) -> None:
        self.version = version
        self._posted = posted
        self._awaited = False
        self._finished = asyncio.create_task(self._finish(resources))
        self._finished.add_done_callback(self._warn_if_unheard)

    async def wait(self, timeout: float | None = None) -> WeightSyncStatus:
        """Returns once every replica in rotation serves this version, or a newer one has overtaken it."""
        self._awaited = True
        done, _ = await asyncio.wait([self._finished], timeout=timeout)
        if not done:
            self._awaited = False
            raise TimeoutError(f"Version {self.version} is not served yet. See `rollout-fleet status`.")
        if self._finished.cancelled():
            raise FleetError("The connection to the fleet was closed.")
        return self._finished.result()

    async def _finish(self, resources: FleetResources) -> WeightSyncStatus:
        return await await_sync(resources, await asyncio.shield(self._posted))

    def _warn_if_unheard(self, task: "asyncio.Task[WeightSyncStatus]") -> None:
        if not task.cancelled() and task.exception() and not self._awaited:
            log.error("Publishing version %s failed: %s", self.version, task.exception())


class AsyncRun:
    """Made by `AsyncFleet.begin`."""

    def __init__(self, resources: FleetResources, fleet: RolloutReplica, store: Path, epoch: int) -> None:
        self.epoch = epoch
        self._resources = resources
        self._fleet = fleet
        self._publisher = Publisher(store)
        self._chain_in_doubt = False
        self._shortening: asyncio.Task[None] | None = None
        self._unfinished: set[asyncio.Task[WeightSyncStatus]] = set()
        self._last: AsyncPublication | None = None

    @classmethod
    async def _claim(cls, resources: FleetResources) -> "AsyncRun":
        fleet = await resources.read()
        if fleet.spec.weight_store is None:
            raise FleetError(f"Fleet {resources.name} has nowhere to publish to. Set its spec.weightStore.")
        store = Path(fleet.spec.weight_store.path)
        try:
            epoch = await resources.claim_epoch(
                lambda lowest: asyncio.to_thread(reserve_epoch, store, lowest)
            )
        except OSError as error:
            claim = fleet.spec.weight_store.claim_name
            raise FleetError(
                f"Mount the claim {claim} at {store}, writable by this user. ({error})"
            ) from error
        return cls(resources, fleet, store, epoch)

    async def publish(self, model: Weights, version: int, **options: Unpack[SyncOptions]) -> AsyncPublication:
        """Returns once the weights are copied. They are written and served in the background."""
        await self._make_room(version, options)
        return await self._submit(await asyncio.to_thread(take_snapshot, model), version, options)

    async def _make_room(self, version: int, options: SyncOptions) -> None:
        """Memory holds the last version and this one at most, however far the trainer outruns the store."""
        check_sync(version, options)
        await self._flush()
        try:
            fleet = await self._resources.read()
        except Unavailable:
            return  # the operator fences too, so training need not stop for the API server
        if fleet.metadata.uid != self._fleet.metadata.uid:
            raise Fenced(f"Fleet {self._resources.name} was deleted and made again. Call begin() anew.")
        if fleet.epoch > self.epoch:
            raise Fenced(
                f"This run has epoch {self.epoch}, but the fleet has moved on to epoch {fleet.epoch}."
            )

    async def _submit(self, contents: Contents, number: int, options: SyncOptions) -> AsyncPublication:
        version = WeightVersion(self.epoch, int(number))
        posted = asyncio.create_task(self._write_and_post(contents, version, options))
        self._last = publication = AsyncPublication(version, self._resources, posted)
        self._unfinished.add(publication._finished)
        publication._finished.add_done_callback(self._note_ending)
        return publication

    async def _write_and_post(self, contents: Contents, version: WeightVersion, options: SyncOptions) -> str:
        in_full, self._chain_in_doubt = self._chain_in_doubt, False
        source = await asyncio.to_thread(self._publisher.write, version, contents, in_full=in_full)
        spec = build_sync_spec(self._resources.name, version, source, options)
        name = await self._resources.post_sync(self._fleet, spec)
        self._shortening = asyncio.create_task(asyncio.to_thread(self._publisher.shorten_chain))
        return name

    def _note_ending(self, task: "asyncio.Task[WeightSyncStatus]") -> None:
        """A failed version's files may be damaged, and would then take every later delta with them."""
        self._unfinished.discard(task)
        if not task.cancelled() and task.exception():
            self._chain_in_doubt = True

    async def _flush(self) -> None:
        """Waits until the last version is written and posted, and raises its error if nobody has seen it."""
        if last := self._last:
            await asyncio.wait([last._posted])
            if self._shortening:
                await asyncio.shield(self._shortening)
            self._last = None
            if not last._awaited:
                last._posted.result()

    async def _close(self) -> None:
        try:
            await self._flush()
        finally:
            self._publisher.close()
            for task in self._unfinished:
                task.cancel()
            await asyncio.gather(*self._unfinished, return_exceptions=True)
