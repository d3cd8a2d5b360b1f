"""Posts a WeightSync for a trainer that knows nothing of epochs, and often names no version."""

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
from rollout_fleet.client.publish.syncing import PostedSync, await_outcome, build_sync_spec, post_sync
from rollout_fleet.client.runs.outside_run import DELTA_BASE_ANNOTATION, OutsideRun
from rollout_fleet.protocol.bridge import ServeFolder
from rollout_fleet.protocol.direct import TransferGroup

_STEP = re.compile(r"(?:step|checkpoint|delta|-v)[_-]?([0-9]{1,15})/*$")
_SPARE_SECONDS = 30
_TURNS: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
"""So that two calls at once do not each claim an epoch."""


class OutsideSyncs:
    def __init__(self, api: FleetApi, run: OutsideRun) -> None:
        self._api = api
        self._run = run
        self._turn = _TURNS.setdefault((api.namespace, api.name), asyncio.Lock())

    async def set_delta_base(self, fleet: RolloutReplica, path: str) -> None:
        await self._api.annotate({DELTA_BASE_ANNOTATION: _in_store(fleet, path)})

    async def serve_folder(self, order: ServeFolder) -> WeightVersion:
        async with self._turn:
            fleet = await self._api.read()
            store, uri = fleet.spec.weight_store, _in_store(fleet, order.path)
            if uri is None:
                place = f"its store, {store.uri}" if store else "a store, and it has no spec.weightStore"
                raise ValueError(
                    f"The fleet reads weights only from {place}. The trainer gave {order.path!r:.200}."
                )
            source = SyncSource(uri=uri, delta_base=fleet.metadata.annotations.get(DELTA_BASE_ANNOTATION))
            # An open sync is never joined, since a trainer that started again may have rewritten its folder.
            await self.await_all()
            syncs = await self._api.syncs()
            served = syncs[-1] if syncs and syncs[-1].status.phase is SyncPhase.COMPLETE else None
            if (
                order.may_be_served
                and served
                and (served.spec.epoch, served.spec.source) == (fleet.epoch, source)
            ):
                return served.version
            step = _STEP.search(uri)
            number = int(step[1]) if step and order.number is None else order.number
            return await self._await_served(await self._post(syncs, source, number, order.model_name))

    async def open_transfer(self, group: TransferGroup) -> WeightVersion:
        source = SyncSource(transfer=TransferSource(group=group.name, replicas=group.replicas))
        async with self._turn:
            spec = (await self._post(await self._api.syncs(), source, None, None)).spec
        return WeightVersion(spec.epoch, spec.version)

    async def await_newest(self) -> WeightVersion:
        syncs = await self._api.syncs()
        if not syncs:
            raise FleetError("The fleet has no sync to wait for.")
        fleet, newest = await self._api.read(), syncs[-1]
        return await self._await_served(PostedSync(fleet, newest.spec, newest.metadata.name))

    async def await_all(self) -> None:
        async with self._deadline():
            for sync in await self._api.syncs():
                if not sync.finished:
                    with suppress(SyncDeleted):
                        await self._api.finished_sync(sync.metadata.name)

    async def _await_served(self, posted: PostedSync) -> WeightVersion:
        async with self._deadline():
            if (await await_outcome(self._api, posted)).phase is not SyncPhase.COMPLETE:
                raise FleetError(
                    f"A later version overtook WeightSync {posted.name}. Is another trainer running?"
                )
        return WeightVersion(posted.spec.epoch, posted.spec.version)

    @asynccontextmanager
    async def _deadline(self) -> AsyncIterator[None]:
        """Only the operator ends a sync, and these trainers would wait for ever while it is down."""
        seconds = 2 * (await self._api.read()).spec.sync_defaults.timeout_seconds + _SPARE_SECONDS
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise Unavailable(f"The sync has not ended in {seconds} s. Is the operator running?") from None

    async def _post(
        self,
        syncs: Sequence[WeightSync],
        source: SyncSource,
        number: int | None,
        model_name: str | None,
    ) -> PostedSync:
        """A number that does not rise is that of a trainer which has started again, and gets a new epoch."""
        fleet = await self._api.read()
        self._run.check(fleet, changes_weights=True)
        if WEIGHTS in fleet.spec.asleep:
            raise FleetError("The fleet is asleep, so it can take no weights. Wake them first.")
        epoch = fleet.epoch
        known = (fleet.status.target, *(sync.version for sync in syncs))
        is_own = self._run.holds_epoch(fleet)
        taken = [each.version for each in known if each and each.epoch == epoch and is_own]
        number = max(taken, default=0) + 1 if number is None else number
        spec = build_sync_spec(self._api.name, WeightVersion(epoch, number), source, {})
        if not is_own or any(number <= each for each in taken):
            epoch = await self._run.claim_epoch()
        spec = spec.model_copy(update={"epoch": epoch, "model_name": model_name})
        return await post_sync(self._api, fleet, spec)


def _in_store(fleet: RolloutReplica, path: str) -> str | None:
    store, uri = fleet.spec.weight_store, f"file://{path}" if path.startswith("/") else path
    parts = parts_inside(store.uri, uri) if store else None
    return None if parts is None or ".." in parts else uri
