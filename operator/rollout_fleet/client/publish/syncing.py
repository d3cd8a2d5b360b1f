"""Posts a WeightSync, and turns its ending into a result or an error."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync, WeightSyncSpec, WeightSyncStatus
from rollout_fleet.client.connection.fencing import fenced_error
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import Fenced, SyncDeleted, SyncFailed


class PostedSync(NamedTuple):
    """A WeightSync that was created, with all that it takes to create it again."""

    fleet: RolloutReplica
    spec: WeightSyncSpec
    name: str
    upload_again: Callable[[WeightVersion], Awaitable[bool]] | None = None
    """Sends weights that went through the gateway once more, and returns whether it could."""

    @property
    def version(self) -> WeightVersion:
        return WeightVersion(self.spec.epoch, self.spec.version)


async def post_sync(api: FleetApi, fleet: RolloutReplica, spec: WeightSyncSpec) -> PostedSync:
    return PostedSync(fleet, spec, await api.post_sync(fleet, spec))


async def await_outcome(api: FleetApi, posted: PostedSync) -> WeightSyncStatus:
    """Returns the final status of a sync's version, or raises if that version was refused.

    Finding out may take another sync. A version whose sync was deleted may land all the same, and the
    operator then says so of a second sync. An upload that was lost with its replica is no fault of the
    weights, so it is made once more.
    """
    name, upload_again = posted.name, posted.upload_again
    is_repeat = False
    while True:
        try:
            sync = await api.finished_sync(name)
        except SyncDeleted:
            if status := await _status_from_fleet(api, posted):
                return status
            if posted.spec.source.transfer:
                raise  # its weights were sent once, and cannot be asked for again
        else:
            reason = _failure_reason(sync)
            if reason == "Stale" and is_repeat:  # a newer version landed between the two syncs
                return WeightSyncStatus(phase=SyncPhase.SUPERSEDED)
            if reason == "StagingFailed" and upload_again and await upload_again(posted.version):
                upload_again = None
            else:
                return _status_unless_failed(sync)
        name = await api.post_sync(posted.fleet, posted.spec)
        is_repeat = True


async def _status_from_fleet(api: FleetApi, posted: PostedSync) -> WeightSyncStatus | None:
    """Returns what the fleet's own status says of a deleted sync, or None if that settles nothing."""
    fleet = await api.find()
    if error := fenced_error(fleet, posted.fleet.metadata.uid, posted.spec.epoch):
        raise error from None
    target = fleet.status.target if fleet else None
    if target and target > posted.version:
        return WeightSyncStatus(phase=SyncPhase.SUPERSEDED)
    if target == posted.version and posted.spec.source.transfer:
        return WeightSyncStatus(phase=SyncPhase.COMPLETE)
    return None


def _failure_reason(sync: WeightSync) -> str | None:
    failed = sync.status.condition("Failed")
    return failed.reason if failed and sync.status.phase is SyncPhase.FAILED else None


def _status_unless_failed(sync: WeightSync) -> WeightSyncStatus:
    """Raises for a sync that failed. One that a newer sync overtook has not failed, but is Superseded."""
    failed = sync.status.condition("Failed")
    if failed and sync.status.phase is SyncPhase.FAILED:
        error_type = Fenced if failed.reason == "Fenced" else SyncFailed
        raise error_type(f"Version {sync.version} was not served ({failed.reason}): {failed.message}")
    return sync.status
