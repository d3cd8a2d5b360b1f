"""What the plans see of a fleet."""

from dataclasses import dataclass

from rollout_fleet.api.meta import Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.protocol.replica import Directive, Report


@dataclass(frozen=True)
class Problem:
    """Why a fleet is not ready, as a condition's reason and message."""

    reason: str
    message: str


@dataclass(frozen=True)
class PodView:
    name: str
    uid: str
    is_replica: bool = True
    ip: str | None = None
    ready: bool = False
    terminating: bool = False
    spec_hash: str = ""
    problem: Problem | None = None


@dataclass(frozen=True)
class ChildView:
    uid: str
    version: int | str
    """Changes whenever anyone changes the object, its status aside."""
    observed: bool
    """Whether the object's own controller has seen that version."""

    @classmethod
    def of(cls, manifest: Manifest) -> "ChildView":
        metadata = manifest["metadata"]
        generation = metadata.get("generation")
        return cls(
            uid=metadata["uid"],
            version=generation or metadata["resourceVersion"],
            observed=manifest.get("status", {}).get("observedGeneration") == generation,
        )


@dataclass(frozen=True)
class ReplicaView:
    pod: PodView
    report: Report | None = None
    """None while the agent does not answer."""
    directives: tuple[Directive, ...] = ()
    """Every directive that the agent has or may be about to get, the newest first."""

    @property
    def in_rotation(self) -> bool:
        """An agent that the operator cannot reach may still be serving, so its pod's readiness counts."""
        return self.report.in_rotation if self.report else self.pod.ready and not self.pod.terminating

    def may_swap_to(self, release_id: str | None = None) -> bool:
        """Whether it is swapping to that release, or to any, or holds a permit that it has yet to use."""
        if self.report is None:
            return False
        used = {*self.report.failures, self.report.proven.id if self.report.proven else None}
        open_ids = ({directive.permit for directive in self.directives} - used | {self.report.swapping}) - {
            None
        }
        return release_id in open_ids if release_id else bool(open_ids)


@dataclass(frozen=True)
class Observation:
    fleet: RolloutReplica | None
    syncs: list[WeightSync]
    pods: list[PodView]
    children: dict[tuple[str, str], ChildView]
    """By kind and name."""

    @property
    def open_syncs(self) -> list[WeightSync]:
        return [sync for sync in self.syncs if not sync.finished]
