"""The Kubernetes Events that a change of status is worth."""

from collections.abc import Iterator
from dataclasses import dataclass

from rollout_fleet.api.meta import Manifest, Metadata
from rollout_fleet.api.rollout_replica import RolloutReplicaStatus
from rollout_fleet.api.weight_sync import SyncPhase, WeightSyncStatus
from rollout_fleet.controller.plan.holder_plan import HOLDING_WEIGHTS, WEIGHTS_LOST
from rollout_fleet.controller.status.conditions import timestamp
from rollout_fleet.kube.kinds import Kind

_ORDINARY_REASONS = ("Ready", "Starting", "ScaledToZero", "HandingOver")


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False

    def to_manifest(self, kind: Kind, about: Metadata, now: float) -> Manifest:
        when = timestamp(now).isoformat()
        return {
            "metadata": {"generateName": f"{about.name[:200].rstrip('.-')}-"},
            "involvedObject": kind.type_meta()
            | {"namespace": about.namespace, "name": about.name, "uid": about.uid},
            "type": "Warning" if self.warning else "Normal",
            "reason": self.reason,
            "message": self.message[:1024],
            "source": {"component": "rollout-fleet"},
            "firstTimestamp": when,
            "lastTimestamp": when,
            "count": 1,
        }


_ARRIVALS = {
    "Paused": Event("Paused", "Every replica has paused."),
    "Asleep": Event("Asleep", "Every replica has fallen asleep."),
    "Serving": Event("Resumed", "Every replica takes requests again."),
}


def fleet_events(before: RolloutReplicaStatus, after: RolloutReplicaStatus) -> Iterator[Event]:
    for name in ("Ready", HOLDING_WEIGHTS, WEIGHTS_LOST):
        was, now = before.condition(name), after.condition(name)
        if now and (was is None or was.reason != now.reason):
            yield Event(now.reason, now.message, warning=now.reason not in _ORDINARY_REASONS)
    if before.state not in (None, after.state) and after.state in _ARRIVALS:
        yield _ARRIVALS[after.state]
    if before.target and after.target and before.target.epoch != after.target.epoch:
        yield Event("NewEpoch", f"The target went from version {before.target} to {after.target}.")


def sync_events(after: WeightSyncStatus) -> Iterator[Event]:
    finished = after.condition("Finished")
    if finished and after.holds("Finished"):
        yield Event(finished.reason, finished.message, warning=after.phase is SyncPhase.FAILED)
