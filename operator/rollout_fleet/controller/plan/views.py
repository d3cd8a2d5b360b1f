"""What the plans see of a fleet."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from rollout_fleet.api.meta import Manifest
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import WeightSync
from rollout_fleet.kube import kinds
from rollout_fleet.protocol.pod_group import NodeRank
from rollout_fleet.protocol.replica import AgentSpec, AgentStatus, WeightUpdate

SILENCE_SECONDS = 60
"""How long a silent agent is taken to be carrying on with its swap, before another gets its turn."""


@dataclass(frozen=True)
class Problem:
    """What is wrong with a fleet or a sync, as a condition's reason and message."""

    reason: str
    message: str


@dataclass(frozen=True)
class PodView:
    name: str
    uid: str
    is_replica: bool = True
    agent_url: str | None = None
    ready: bool = False
    terminating: bool = False
    spec_hash: str = ""
    problem: Problem | None = None
    revision: str = ""
    """Differs between pods of different templates, as before and after an upgrade of the chart."""
    created: float = 0
    due: float | None = None
    """When the grace period of a deleted pod ends."""
    node: str = ""
    owner: str | None = None
    """The uid of the object that controls the pod."""
    model_revision: str = ""
    """The `engine.revision` that the pod was made for, if there was one."""
    model_commit: str | None = None
    """The commit that its engine is told to load. Without one, the engine asks the hub at every start."""


@dataclass(frozen=True)
class ChildView:
    uid: str
    version: int | str
    """Changes whenever anyone changes the object, its status aside."""
    observed: bool
    """Whether the object's own controller has seen that version."""
    owner: str | None = None
    """The uid of the object that controls this one."""

    @classmethod
    def of(cls, manifest: Manifest) -> "ChildView":
        metadata = manifest["metadata"]
        generation = metadata.get("generation")
        return cls(
            uid=metadata["uid"],
            version=generation or metadata["resourceVersion"],
            observed=manifest.get("status", {}).get("observedGeneration") == generation,
            owner=read_owner(metadata),
        )


def read_owner(metadata: Manifest) -> str | None:
    owners = metadata.get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


@dataclass
class ReplicaView:
    """One replica as one pass sees it. It is not frozen only because that slows a pass over a large fleet."""

    pod: PodView
    """Its leader's."""
    agent_status: AgentStatus | None = None
    """None while the agent does not answer."""
    agent_specs: tuple[AgentSpec, ...] = ()
    """Every directive that the agent has or may be about to get, the newest first."""
    last_status: AgentStatus | None = None
    """The last report of an agent that has stopped answering."""
    followers: tuple[PodView, ...] = ()
    silent_seconds: float = 0
    """How long ago the agent stopped answering."""
    turn_seconds: float = 0
    """How long ago the replica was last given a permit."""
    unknown_permissions: frozenset[str] = frozenset()
    """The ids of releases for which an earlier operator may have given a permit that is still in force."""

    @property
    def pods(self) -> tuple[PodView, ...]:
        return self.pod, *self.followers

    @property
    def terminating(self) -> bool:
        return self.pod.terminating or (
            bool(self.followers) and any(pod.terminating for pod in self.followers)
        )

    def is_from(self, spec_hash: str) -> bool:
        return all(pod.spec_hash == spec_hash for pod in self.pods)

    @property
    def in_rotation(self) -> bool:
        """An agent that the operator cannot reach may still be serving, so its pod's readiness counts."""
        return (
            self.agent_status.in_rotation
            if self.agent_status
            else self.pod.ready and not self.pod.terminating
        )

    @property
    def latest_status(self) -> AgentStatus | None:
        return self.agent_status or self.last_status

    @cached_property
    def pending_swaps(self) -> set[str]:
        """The ids of the releases that it is swapping to, or has a permit for that it has yet to use."""
        agent_status = self.latest_status
        if agent_status is None or self.silent_seconds > SILENCE_SECONDS:
            return set()
        used = {*agent_status.failures, agent_status.proven.id if agent_status.proven else None}
        permits = {agent_spec.may_swap_to for agent_spec in self.agent_specs} - used
        return set(filter(None, (*permits, agent_status.swapping)))

    def may_yet_serve(self, update_id: str) -> bool:
        """Whether the replica may yet turn out to serve that release, however long it has been silent.

        A permit counts until the agent has reported a directive without it. That holds after a failed swap
        too, since an agent that restarts forgets its failures and tries again.
        """
        agent_status = self.latest_status
        return (
            update_id in self.unknown_permissions
            or any(agent_spec.may_swap_to == update_id for agent_spec in self.agent_specs)
            or (agent_status is not None and agent_status.swapping == update_id)
        )

    def can_be_canary(self, target: WeightUpdate) -> bool:
        """One that cannot get the target may go straight on, or a target with no files would block all."""
        stuck = self.agent_status is not None and target.id in self.agent_status.failures
        return self.agent_status is not None and (self.in_rotation or stuck) and not self.terminating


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
    def replica_pods(self) -> list[PodView]:
        """The pods of the fleet's own StatefulSet. Any pod can have their labels, and must get no token."""
        if self.fleet is None:
            return []
        metadata = self.fleet.metadata
        stateful_set = self.children.get((kinds.STATEFUL_SET.name, metadata.name))
        if stateful_set is None or stateful_set.owner != metadata.uid:
            return []
        numbered = re.compile(rf"{re.escape(metadata.name)}-[0-9]+")
        return [pod for pod in self.pods if pod.owner == stateful_set.uid and numbered.fullmatch(pod.name)]

    @property
    def crews(self) -> list[list[PodView]]:
        """Each replica's pods, by rank. For a missing leader the next stands in, with no agent to ask."""
        nodes = self.fleet.spec.parallelism.nodes if self.fleet else 1
        pods = self.replica_pods
        if nodes == 1:
            return [[pod] for pod in pods]
        crews: dict[int, dict[int, PodView]] = {}
        for pod in pods:
            seat = NodeRank.of(pod.name, nodes)
            crews.setdefault(seat.replica, {})[seat.rank] = pod
        return [
            [
                pod if 0 in crew else replace(pod, agent_url=None, ready=False)
                for _, pod in sorted(crew.items())
            ]
            for crew in crews.values()
        ]
