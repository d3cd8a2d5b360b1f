"""The arguments of a publish, and the WeightSync that they ask for."""

import operator
from dataclasses import dataclass
from typing import TypedDict

from pydantic import ValidationError

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import FleetRef, SyncSource, WeightSyncSpec
from rollout_fleet.client.trainer.adapter_source import Adapter
from rollout_fleet.protocol.probe import Probe

TTL_SECONDS = 600
"""How long a WeightSync that the client has posted stays after it has finished."""


class SyncOptions(TypedDict, total=False):
    """The settings of one sync. Each defaults to the fleet's `spec.syncDefaults`."""

    in_flight_policy: str
    max_paused: int | str
    timeout_seconds: int


@dataclass(frozen=True)
class PublishOptions:
    """The arguments of `publish` or `begin`, apart from the weights."""

    number: int
    keep: bool
    probe: Probe | None
    sync: SyncOptions
    adapter: Adapter = False

    def check(self, fleet: RolloutReplica | None = None) -> None:
        """Raises for a bad argument and, if `fleet` is given, for one that this fleet cannot honour."""
        check_sync(self.number, self.sync)
        if not isinstance(self.probe, Probe | None):
            raise TypeError(f"probe must be a Probe(token_ids, logprobs), not a {type(self.probe).__name__}.")
        if self.keep and fleet and fleet.spec.weight_store is None:
            raise ValueError(
                f"Fleet {fleet.metadata.name} has nowhere to keep a version. Set its spec.weightStore."
            )


def build_sync_spec(
    fleet: str, version: WeightVersion, source: SyncSource, options: SyncOptions
) -> WeightSyncSpec:
    """Returns the spec of a sync. A bad option raises an error that names it as the trainer wrote it."""
    known = SyncOptions.__optional_keys__
    if unknown := options.keys() - known:
        raise TypeError(f"A sync has no option {min(unknown)!r}. It has {sorted(known)}.")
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
        problems = error.errors()
        advice = ", or: ".join(problem["msg"] for problem in problems)
        raise ValueError(f"{problems[0]['loc'][0]} is {problems[0]['input']!r}: {advice}.") from None


def check_sync(version: int, options: SyncOptions) -> None:
    """Raises for bad arguments, before an epoch is claimed or anything is written."""
    build_sync_spec("fleet", WeightVersion(0, version), SyncSource(), options)
