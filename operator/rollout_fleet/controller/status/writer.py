"""Decides when a status is worth writing, and records the events and metrics that go with a change."""

import logging
from collections.abc import Sequence

from rollout_fleet.api.rollout_replica import RolloutReplica, RolloutReplicaStatus
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync, WeightSyncStatus
from rollout_fleet.controller.backend import Event, FleetStore
from rollout_fleet.controller.status.events import fleet_events, sync_events
from rollout_fleet.controller.status.metrics import FLEET_METRICS
from rollout_fleet.runtime.logs import describing

log = logging.getLogger(__name__)

_FIRST_INTERVAL_SECONDS = 0.5
_SHORTEST_INTERVAL_SECONDS = 2
_LONGEST_INTERVAL_SECONDS = 30


class StatusWriter:
    """Writes the statuses of one fleet and its syncs, and skips every write that would change nothing."""

    def __init__(self, store: FleetStore) -> None:
        self._store = store
        self._written_at: dict[str, float] = {}
        """When the status of each open sync was last written, or else when the sync was first seen."""

    def track(self, open_syncs: Sequence[WeightSync], now: float) -> None:
        """Notes which syncs are open, and forgets the others. Every reconcile begins with this."""
        uids = (sync.metadata.uid for sync in open_syncs)
        self._written_at = {uid: self._written_at.get(uid, now) for uid in uids}

    async def write_fleet(self, fleet: RolloutReplica, status: RolloutReplicaStatus) -> None:
        if status != fleet.status and await self._store.write_fleet_status(fleet, status):
            for event in fleet_events(fleet.status, status):
                await self.record(fleet, event)

    async def write_sync(self, sync: WeightSync, status: WeightSyncStatus, now: float) -> None:
        uid = sync.metadata.uid
        last_write = self._written_at[uid]
        if status == sync.status or now < last_write + _seconds_between_writes(sync, status, last_write):
            return
        if not await self._store.write_sync_status(sync, status):
            return
        self._written_at[uid] = now
        if status.holds("Finished"):
            metrics = FLEET_METRICS.of(sync.metadata.namespace, sync.spec.rollout_replica_ref.name)
            metrics.count_finished_sync(sync, status, now)
        with describing(version=sync.version):
            for event in sync_events(status):
                await self.record(sync, event)

    async def record(self, about: RolloutReplica | WeightSync, event: Event) -> None:
        """Logs the event, and records it on the resource."""
        kind, metadata = type(about).__name__, about.metadata
        log.info("%s %s/%s: %s: %s", kind, metadata.namespace, metadata.name, event.reason, event.message)
        await self._store.record_event(about, event)


def _seconds_between_writes(sync: WeightSync, status: WeightSyncStatus, last_write: float) -> float:
    """Returns how long after the last write the new status of a sync is due.

    An outcome is due at once. Progress is written less often as the sync ages, so a sync of any length costs
    only a few writes, and a quick one costs a single write.
    """
    before = sync.status
    if status.holds("Finished") or _is_withdrawn(status) != _is_withdrawn(before):
        return 0
    if before.phase is None and status.phase is not SyncPhase.PENDING:
        return _FIRST_INTERVAL_SECONDS
    if status.phase is not before.phase:
        return 0
    if _reason_of(status) != _reason_of(before):
        return _SHORTEST_INTERVAL_SECONDS
    age = last_write - sync.metadata.creation_timestamp.timestamp()
    return min(max(age, _SHORTEST_INTERVAL_SECONDS), _LONGEST_INTERVAL_SECONDS)


def _is_withdrawn(status: WeightSyncStatus) -> bool:
    failed = status.condition("Failed")
    return failed is not None and failed.status == "Unknown"


def _reason_of(status: WeightSyncStatus) -> str | None:
    finished = status.condition("Finished")
    return finished.reason if finished else None
