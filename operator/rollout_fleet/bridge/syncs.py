"""Posts WeightSyncs for a trainer that knows nothing of epochs, and often names no version."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from weakref import WeakValueDictionary

from rollout_fleet.api.rollout_replica import WEIGHTS, RolloutReplica
from rollout_fleet.api.uris import parts_inside
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, SyncSource, TransferSource, WeightSync
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError, SyncDeleted, Unavailable
from rollout_fleet.client.publish.options import build_sync_spec
from rollout_fleet.client.publish.syncing import PostedSync, await_outcome, post_sync
from rollout_fleet.client.runs.outside_run import DELTA_BASE_ANNOTATION, OutsideRun
from rollout_fleet.protocol.bridge import ServeFolder
from rollout_fleet.protocol.direct import TransferGroup

_STEP = re.compile(r"(?:step|checkpoint|delta|-v)[_-]?([0-9]{1,15})/*$")
"""The step at the end of a folder's name, as trainers write it."""
_SPARE_SECONDS = 30
"""How much longer than its own deadlines a sync is waited for."""
_FLEET_LOCKS: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
"""A lock for each fleet, so that two calls at once do not each claim an epoch."""


class OutsideSyncs:
    """The syncs of one outside run."""

    def __init__(self, api: FleetApi, run: OutsideRun) -> None:
        self._api = api
        self._run = run
        self._lock = _FLEET_LOCKS.setdefault((api.namespace, api.name), asyncio.Lock())

    async def set_delta_base(self, fleet: RolloutReplica, path: str) -> None:
        """Records where SkyRL's deltas begin. A path outside the store leaves the default."""
        await self._api.annotate({DELTA_BASE_ANNOTATION: _uri_in_store(fleet, path)})

    async def serve_folder(self, request: ServeFolder) -> WeightVersion:
        """Has the fleet serve a folder of its store, and returns the version once it does."""
        async with self._lock:
            fleet = await self._api.read()
            uri = _require_in_store(fleet, request.path)
            source = SyncSource(uri=uri, delta_base=fleet.metadata.annotations.get(DELTA_BASE_ANNOTATION))
            # An open sync is never joined, since a trainer that started again may have rewritten its folder.
            await self.await_all()
            syncs = await self._api.syncs()
            if request.may_be_served and syncs and _has_served(syncs[-1], fleet.epoch, source):
                return syncs[-1].version
            number = _step_in(uri) if request.number is None else request.number
            return await self._await_served(await self._post(syncs, source, number, request.model_name))

    async def open_transfer(self, group: TransferGroup) -> WeightVersion:
        """Posts the sync of a direct transfer, and returns its version without waiting."""
        source = SyncSource(transfer=TransferSource(group=group.name, replicas=group.replicas))
        async with self._lock:
            posted = await self._post(await self._api.syncs(), source, number=None, model_name=None)
        return posted.version

    async def await_newest(self) -> WeightVersion:
        """Returns the version of the newest sync once the fleet serves it."""
        syncs = await self._api.syncs()
        if not syncs:
            raise FleetError("The fleet has no sync to wait for.")
        newest = syncs[-1]
        return await self._await_served(PostedSync(await self._api.read(), newest.spec, newest.metadata.name))

    async def await_all(self) -> None:
        """Returns once every open sync has ended, in whatever way."""
        async with self._deadline():
            for sync in await self._api.syncs():
                if not sync.finished:
                    with suppress(SyncDeleted):
                        await self._api.finished_sync(sync.metadata.name)

    async def _await_served(self, posted: PostedSync) -> WeightVersion:
        async with self._deadline():
            status = await await_outcome(self._api, posted)
        if status.phase is not SyncPhase.COMPLETE:
            raise FleetError(
                f"A later version overtook WeightSync {posted.name}. Is another trainer running?"
            )
        return posted.version

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """Bounds a wait for syncs, since outside trainers would wait for ever while the operator is down."""
        fleet = await self._api.read()
        seconds = 2 * fleet.spec.sync_defaults.timeout_seconds + _SPARE_SECONDS
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise Unavailable(f"The sync has not ended in {seconds} s. Is the operator running?") from None

    async def _post(
        self, syncs: Sequence[WeightSync], source: SyncSource, number: int | None, model_name: str | None
    ) -> PostedSync:
        """Posts a sync for version `number`, or for the next version.

        A number that does not rise is that of a trainer which has started again, so it gets a new epoch.
        """
        fleet = await self._api.read()
        self._run.check(fleet, changes_weights=True)
        if WEIGHTS in fleet.spec.asleep:
            raise FleetError("The fleet is asleep, so it can take no weights. Wake them first.")
        holds_epoch = self._run.holds_epoch(fleet)
        highest = _highest_number(fleet, syncs) if holds_epoch else None
        if number is None:
            number = (highest or 0) + 1
        # The spec is built first, so that a bad number claims no epoch.
        spec = build_sync_spec(self._api.name, WeightVersion(fleet.epoch, number), source, {})
        has_restarted = highest is not None and number <= highest
        epoch = fleet.epoch if holds_epoch and not has_restarted else await self._run.claim_epoch()
        spec = spec.model_copy(update={"epoch": epoch, "model_name": model_name})
        return await post_sync(self._api, fleet, spec)


def _highest_number(fleet: RolloutReplica, syncs: Sequence[WeightSync]) -> int | None:
    """Returns the highest version that the fleet's present epoch has used, or None if it has used none."""
    versions = [fleet.status.target, *(sync.version for sync in syncs)]
    return max((each.version for each in versions if each and each.epoch == fleet.epoch), default=None)


def _has_served(sync: WeightSync, epoch: int, source: SyncSource) -> bool:
    return sync.status.phase is SyncPhase.COMPLETE and sync.spec.epoch == epoch and sync.spec.source == source


def _step_in(uri: str) -> int | None:
    step = _STEP.search(uri)
    return int(step[1]) if step else None


def _require_in_store(fleet: RolloutReplica, path: str) -> str:
    if uri := _uri_in_store(fleet, path):
        return uri
    store = fleet.spec.weight_store
    where = f"its store, {store.uri}" if store else "a store, and it has no spec.weightStore"
    raise ValueError(f"The fleet reads weights only from {where}. The trainer gave {path!r:.200}.")


def _uri_in_store(fleet: RolloutReplica, path: str) -> str | None:
    """Returns the URI for a trainer's path or URI, or None if that is not inside the fleet's store."""
    store = fleet.spec.weight_store
    uri = f"file://{path}" if path.startswith("/") else path
    parts = parts_inside(store.uri, uri) if store else None
    return None if parts is None or ".." in parts else uri
