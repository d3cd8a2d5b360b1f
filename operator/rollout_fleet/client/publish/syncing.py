"""Asks for a sync, and turns its ending into a result or an error."""

import operator
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypedDict

from pydantic import ValidationError

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import (
    FleetRef,
    SyncPhase,
    SyncSource,
    WeightSync,
    WeightSyncSpec,
    WeightSyncStatus,
)
from rollout_fleet.client.connection.fencing import fenced_error
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import Fenced, SyncDeleted, SyncFailed

TTL_SECONDS = 600


class SyncOptions(TypedDict, total=False):
    """Each defaults to the fleet's `spec.syncDefaults`."""

    in_flight_policy: str
    max_paused: int | str
    timeout_seconds: int


class PostedSync(NamedTuple):
    """A WeightSync that was created, with all that it takes to create it again."""

    fleet: RolloutReplica
    spec: WeightSyncSpec
    name: str
    upload_again: Callable[[WeightVersion], Awaitable[bool]] | None = None
    """For weights that went through the gateway. It returns whether they were sent."""


def build_sync_spec(
    fleet: str, version: WeightVersion, source: SyncSource, options: SyncOptions
) -> WeightSyncSpec:
    if unknown := options.keys() - SyncOptions.__optional_keys__:
        raise TypeError(
            f"A sync has no option {min(unknown)!r}. It has {sorted(SyncOptions.__optional_keys__)}."
        )
    fields = {
        "rollout_replica_ref": FleetRef(name=fleet),
        "epoch": version.epoch,
        "version": operator.index(version.version),
        "source": source,
        "ttl_seconds_after_finished": TTL_SECONDS,
    }
    try:
        return WeightSyncSpec.model_validate(fields | options)
    except ValidationError as error:
        first, advice = error.errors()[0], ", or: ".join(problem["msg"] for problem in error.errors())
        raise ValueError(f"{first['loc'][0]} is {first['input']!r}: {advice}.") from None


def check_sync(version: int, options: SyncOptions) -> None:
    """Raises for bad arguments, before an epoch is claimed or anything is written."""
    build_sync_spec("fleet", WeightVersion(0, version), SyncSource(), options)


def _outcome_of(sync: WeightSync) -> WeightSyncStatus:
    """A sync that a newer one overtook has not failed: its phase is Superseded."""
    failed = sync.status.condition("Failed")
    if failed and sync.status.phase is SyncPhase.FAILED:
        error = Fenced if failed.reason == "Fenced" else SyncFailed
        raise error(f"Version {sync.version} was not served ({failed.reason}): {failed.message}")
    return sync.status


async def post_sync(api: FleetApi, fleet: RolloutReplica, spec: WeightSyncSpec) -> PostedSync:
    return PostedSync(fleet, spec, await api.post_sync(fleet, spec))


async def await_outcome(api: FleetApi, posted: PostedSync) -> WeightSyncStatus:
    """Returns or raises what became of a sync's version, which may take another sync to find out.

    A version whose sync is deleted may land all the same, and the operator then says so of a second sync.
    An upload that was lost with its replica is no fault of the weights, so it is made once more.
    """
    spec, name, upload_again, is_repeat = posted.spec, posted.name, posted.upload_again, False
    version = WeightVersion(spec.epoch, spec.version)
    while True:
        try:
            sync = await api.finished_sync(name)
        except SyncDeleted:
            fleet = await api.find()
            if fence := fenced_error(fleet, posted.fleet.metadata.uid, spec.epoch):
                raise fence from None
            if _is_overtaken(fleet, version):
                return WeightSyncStatus(phase=SyncPhase.SUPERSEDED)
            if spec.source.transfer:  # its weights were sent once, and cannot be asked for again
                if fleet and fleet.status.target == version:
                    return WeightSyncStatus(phase=SyncPhase.COMPLETE)
                raise
        else:
            failed = sync.status.condition("Failed") if sync.status.phase is SyncPhase.FAILED else None
            if is_repeat and failed and failed.reason == "Stale":
                return WeightSyncStatus(phase=SyncPhase.SUPERSEDED)  # between the two syncs
            if not (
                failed and failed.reason == "StagingFailed" and upload_again and await upload_again(version)
            ):
                return _outcome_of(sync)
            upload_again = None
        name, is_repeat = await api.post_sync(posted.fleet, spec), True


def _is_overtaken(fleet: RolloutReplica | None, version: WeightVersion) -> bool:
    return bool(fleet and fleet.status.target and fleet.status.target > version)
