"""Asks for a sync, and turns its ending into a result or an error."""

import operator
from typing import TypedDict

from pydantic import ValidationError

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import FleetRef, SyncPhase, SyncSource, WeightSyncSpec, WeightSyncStatus
from rollout_fleet.client.errors import Fenced, SyncFailed
from rollout_fleet.client.resources import FleetResources

TTL_SECONDS = 600


class SyncOptions(TypedDict, total=False):
    """Each defaults to the fleet's `spec.syncDefaults`."""

    in_flight_policy: str
    max_paused: int | str
    timeout_seconds: int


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


async def await_sync(resources: FleetResources, name: str) -> WeightSyncStatus:
    """A sync that a newer one overtook has not failed: its phase is Superseded."""
    sync = await resources.finished_sync(name)
    failed = sync.status.condition("Failed")
    if failed and sync.status.phase is SyncPhase.FAILED:
        error = Fenced if failed.reason == "Fenced" else SyncFailed
        raise error(f"Version {sync.version} was not served ({failed.reason}): {failed.message}")
    return sync.status
