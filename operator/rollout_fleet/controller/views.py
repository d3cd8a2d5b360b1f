"""What the plans see of a fleet."""

from dataclasses import dataclass, replace
from functools import cached_property

from yarl import URL

from rollout_fleet.api.meta import Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.protocol.crew import Seat
from rollout_fleet.protocol.replica import AGENT_PORT, Directive, Release, Report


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
    revision: str = ""
    """Differs between pods of different templates, as before and after an upgrade of the chart."""
    created: float = 0
    due: float | None = None
    """When the grace period of a deleted pod ends."""

    @cached_property
    def agent_url(self) -> str | None:
        return str(URL.build(scheme="http", host=self.ip, port=AGENT_PORT)) if self.ip else None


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
    """Its leader's."""
    report: Report | None = None
    """None while the agent does not answer."""
    directives: tuple[Directive, ...] = ()
    """Every directive that the agent has or may be about to get, the newest first."""
    last_report: Report | None = None
    """From an agent that stopped answering a moment ago, and may well be carrying on."""
    followers: tuple[PodView, ...] = ()

    @property
    def pods(self) -> tuple[PodView, ...]:
        return self.pod, *self.followers

    @property
    def terminating(self) -> bool:
        return any(pod.terminating for pod in self.pods)

    def is_from(self, spec_hash: str) -> bool:
        return all(pod.spec_hash == spec_hash for pod in self.pods)

    @property
    def in_rotation(self) -> bool:
        """An agent that the operator cannot reach may still be serving, so its pod's readiness counts."""
        return self.report.in_rotation if self.report else self.pod.ready and not self.pod.terminating

    @cached_property
    def open_swaps(self) -> set[str]:
        """The ids of the releases that it is swapping to, or has a permit for that it has yet to use."""
        report = self.report or self.last_report
        if report is None:
            return set()
        used = {*report.failures, report.proven.id if report.proven else None}
        permits = {directive.permit for directive in self.directives} - used
        return set(filter(None, (*permits, report.swapping)))

    def can_prove(self, target: Release) -> bool:
        """One that cannot get the target may go straight on, or a target with no files would block all."""
        stuck = self.report is not None and target.id in self.report.failures
        return self.report is not None and (self.in_rotation or stuck) and not self.terminating


@dataclass(frozen=True)
class Observation:
    fleet: RolloutReplica | None
    syncs: list[WeightSync]
    pods: list[PodView]
    children: dict[tuple[str, str], ChildView]
    """By kind and name."""

    @cached_property
    def open_syncs(self) -> list[WeightSync]:
        return [sync for sync in self.syncs if not sync.finished]

    @property
    def crews(self) -> list[list[PodView]]:
        """Each replica's pods, by rank. For a missing leader the next stands in, with no agent to ask."""
        nodes = self.fleet.spec.parallelism.nodes if self.fleet else 1
        pods = [pod for pod in self.pods if pod.is_replica]
        if nodes == 1:
            return [[pod] for pod in pods]
        crews: dict[int, dict[int, PodView]] = {}
        for pod in (pod for pod in pods if pod.name.rpartition("-")[2].isdecimal()):
            seat = Seat.of(pod.name, nodes)
            crews.setdefault(seat.replica, {})[seat.rank] = pod
        return [
            [pod if 0 in crew else replace(pod, ip=None, ready=False) for _, pod in sorted(crew.items())]
            for crew in crews.values()
        ]
