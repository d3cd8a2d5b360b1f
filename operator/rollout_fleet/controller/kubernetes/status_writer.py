"""Writes the status of both kinds, with its Events, and skips every write that would change nothing."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import TypeVar

from rollout_fleet.api.meta import Manifest, Metadata, Status
from rollout_fleet.api.rollout_replica import RolloutReplica, RolloutReplicaStatus
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync, WeightSyncStatus
from rollout_fleet.controller.plan.views import Observation
from rollout_fleet.controller.status.events import Event, fleet_events, sync_events
from rollout_fleet.controller.status.metrics import METERS
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.runtime.logs import describing

log = logging.getLogger(__name__)

_Resource = TypeVar("_Resource", RolloutReplica, WeightSync)

_PROGRESS_SECONDS = 2
_LONGEST_PROGRESS_SECONDS = 30
"""Within one phase, the time between two writes of a sync's status is its age, held between these two."""


def _reason_of(status: WeightSyncStatus) -> str | None:
    finished = status.condition("Finished")
    return finished.reason if finished else None


def _standing_of(status: WeightSyncStatus) -> tuple[SyncPhase | None, bool]:
    """A change of this is written at once: the phase, and whether the sync is being withdrawn."""
    failed = status.condition("Failed")
    return status.phase, failed is not None and failed.status == "Unknown"


class StatusWriter:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._written: dict[str, tuple[RolloutReplica | WeightSync, float]] = {}

    def freshen(self, seen: Observation, now: float) -> Observation:
        """The watch may lag behind this writer, and a sync that it has ended must not look open again."""
        present = {item.metadata.uid for item in (seen.fleet, *seen.syncs) if item}
        self._written = {uid: written for uid, written in self._written.items() if uid in present}
        fleet = self._freshest(seen.fleet).at(now) if seen.fleet else None
        return replace(seen, fleet=fleet, syncs=[self._freshest(sync) for sync in seen.syncs])

    async def write_fleet(self, fleet: RolloutReplica, status: RolloutReplicaStatus, now: float) -> None:
        if status != fleet.status and (
            result := await self._write(kinds.ROLLOUT_REPLICA, fleet.metadata, status)
        ):
            self._written[fleet.metadata.uid] = RolloutReplica.model_validate(result), now
            await self.post(kinds.ROLLOUT_REPLICA, fleet.metadata, fleet_events(fleet.status, status), now)

    async def write_sync(self, sync: WeightSync, status: WeightSyncStatus, now: float) -> None:
        _, written_at = self._written.get(sync.metadata.uid, (None, 0))
        has_new_reason = _reason_of(status) != _reason_of(sync.status)
        age = 0 if has_new_reason else written_at - sync.metadata.creation_timestamp.timestamp()
        due = written_at + min(max(age, _PROGRESS_SECONDS), _LONGEST_PROGRESS_SECONDS)
        if status == sync.status or (_standing_of(status) == _standing_of(sync.status) and now < due):
            return
        if result := await self._write(kinds.WEIGHT_SYNC, sync.metadata, status):
            self._written[sync.metadata.uid] = WeightSync.model_validate(result), now
            if status.holds("Finished"):
                fleet = sync.spec.rollout_replica_ref.name
                METERS.of(sync.metadata.namespace, fleet).count_ending(sync, status, now)
            with describing(version=sync.version):
                await self.post(kinds.WEIGHT_SYNC, sync.metadata, sync_events(status), now)

    async def post(self, kind: kinds.Kind, about: Metadata, events: Iterable[Event], now: float) -> None:
        for event in events:
            log.info("%s %s/%s: %s: %s", kind.name, about.namespace, about.name, event.reason, event.message)
            try:
                await self._kube.create(kinds.EVENT, about.namespace, event.to_manifest(kind, about, now))
            except KubeError as error:
                log.warning("Could not post that event: %s", error)

    def _freshest(self, seen: _Resource) -> _Resource:
        written, _ = self._written.get(seen.metadata.uid, (None, 0))
        is_newer = written and int(written.metadata.resource_version) > int(seen.metadata.resource_version)
        return written if is_newer and isinstance(written, type(seen)) else seen

    async def _write(self, kind: kinds.Kind, about: Metadata, status: Status) -> Manifest | None:
        """Returns None if the object is gone, or was made again. A later pass tries anew."""
        manifest = {"metadata": {"name": about.name, "uid": about.uid}, "status": status.to_manifest()}
        try:
            return await self._kube.apply(kind, about.namespace, manifest, "status")
        except KubeError as error:
            if error.status in (404, 409):
                return None
            raise
