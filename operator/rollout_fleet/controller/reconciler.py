"""One pass over a fleet: observe, plan, act, report."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import aiohttp

from rollout_fleet.api.rollout_replica import FleetState, RolloutReplica
from rollout_fleet.api.weight_sync import SyncPhase
from rollout_fleet.controller.agents.links import AgentLinks
from rollout_fleet.controller.kubernetes.child_applier import Blocked, ChildApplier
from rollout_fleet.controller.kubernetes.status_writer import StatusWriter
from rollout_fleet.controller.plan.holder_plan import Hold, plan_hold
from rollout_fleet.controller.plan.revision_plan import adopt_commits, find_commit
from rollout_fleet.controller.plan.rollout_plan import adopt_proven, find_min_version, plan_agent_specs
from rollout_fleet.controller.plan.sync_plan import (
    FleetFacts,
    Verdict,
    judge_without_fleet,
    plan_syncs,
    read_withdrawal,
)
from rollout_fleet.controller.plan.update_plan import plan_replacements
from rollout_fleet.controller.plan.views import Observation, PodView, Problem, ReplicaView
from rollout_fleet.controller.specs import children
from rollout_fleet.controller.specs.merge import merge
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.controller.specs.workloads import Workloads
from rollout_fleet.controller.status.events import Event
from rollout_fleet.controller.status.fleet_status import build_fleet_status
from rollout_fleet.controller.status.sync_status import build_sync_status, find_expired
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.protocol.target_history import TargetHistory
from rollout_fleet.runtime import clock

log = logging.getLogger(__name__)

_UNREPORTED_SECONDS = 0.5
"""The progress of a sync is not written for so long, since each write would hold up a quick one."""


class Reconciler:
    def __init__(
        self, kube: Kube, session: aiohttp.ClientSession, settings: Settings, wake: Callable[[], None]
    ) -> None:
        self._kube = kube
        self._settings = settings
        self._links = AgentLinks(session, wake)
        self._writer = StatusWriter(kube)
        self._applier: ChildApplier | None = None
        self._ledger: TargetHistory | None = None
        self._deleted: set[str] = set()
        self._expired: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._workloads: Workloads | None = None

    def close(self) -> None:
        self._links.close()

    async def reconcile(self, seen: Observation) -> None:
        now = clock.time()
        if seen.fleet:
            await self._end_timed_pause(seen.fleet, now)
        seen = self._with_own_deletions(self._writer.freshen(seen, now))
        fleet = seen.fleet
        self._expired &= {sync.metadata.uid for sync in seen.syncs}
        if fleet is None or fleet.metadata.deletion_timestamp:
            self._links.close()
            await self._report_blocked_syncs(seen, None, now)
        else:
            if self._applier is None or self._applier.uid != fleet.metadata.uid:
                self._applier, self._ledger = ChildApplier(self._kube, fleet), None
            try:
                if not await self._reconcile_fleet(self._applier, fleet, seen, now):
                    return
            except Blocked as blocked:
                replicas = [ReplicaView(crew[0], followers=tuple(crew[1:])) for crew in seen.crews]
                await self._report_fleet(fleet, seen, replicas, "", blocked.problem, None, now)
                await self._report_blocked_syncs(seen, blocked.problem, now)
        for expired in (sync.metadata for sync in find_expired(seen.syncs, now)):
            if expired.uid not in self._expired:
                await self._kube.delete(kinds.WEIGHT_SYNC, expired.namespace, expired.name, expired.uid)
                self._expired.add(expired.uid)

    async def _end_timed_pause(self, fleet: RolloutReplica, now: float) -> None:
        """Takes a timed pause out of the spec once it is over, or the next pause would be over with it."""
        state, metadata = fleet.at(now).spec.state, fleet.metadata
        if fleet.spec.paused_until is None or state is FleetState.PAUSED:
            return
        patch = {
            "metadata": {"resourceVersion": metadata.resource_version},
            "spec": {"state": state, "pausedUntil": None},
        }
        try:
            await self._kube.patch(kinds.ROLLOUT_REPLICA, metadata.namespace, metadata.name, patch)
        except KubeError as error:
            # The pause is over all the same, so a refusal must not keep the fleet from its syncs.
            if error.status not in (404, 409):  # the change that came first starts another pass
                log.warning("Could not take the ended pause out of the spec: %s", error)

    def _with_own_deletions(self, seen: Observation) -> Observation:
        """The watch may lag behind, and no plan may count on a pod that an earlier pass has deleted."""
        self._deleted &= {pod.uid for pod in seen.pods}
        pods = [replace(pod, terminating=True) if pod.uid in self._deleted else pod for pod in seen.pods]
        return replace(seen, pods=pods)

    async def _reconcile_fleet(
        self, applier: ChildApplier, fleet: RolloutReplica, seen: Observation, now: float
    ) -> bool:
        """Returns False if all writes that can wait should, because a sync has only just begun."""
        token, api_key = await applier.token(fleet, now), await applier.api_key(fleet, now)
        self._ledger = self._ledger or await applier.read_ledger()
        replicas = await self._links.observe(
            seen.crews, token, [each.metadata.uid for each in seen.open_syncs]
        )

        targets = adopt_commits(adopt_proven(self._ledger, replicas, now), fleet.spec, replicas)
        min_version = find_min_version(targets, replicas, now)
        plan = plan_syncs(seen.open_syncs, FleetFacts(fleet, targets, min_version, replicas, now))

        # The target is saved before any agent hears of it.
        await applier.keep(children.build_ledger(fleet, targets), seen.children)
        self._ledger = targets
        self._links.direct(plan_agent_specs(fleet.spec, targets, plan.candidate, min_version, replicas))
        commit = find_commit(targets, fleet.spec)
        workloads = Workloads.of(fleet, token, api_key, commit, self._settings, self._workloads)
        self._workloads = workloads
        hold = plan_hold(fleet, targets.target, workloads.spec_hash, replicas)
        problem = await self._keep_workloads(applier, fleet, workloads, hold, seen, replicas, now)
        if hold and problem and problem.reason == "FailedCreate" and len(replicas) >= fleet.spec.replicas:
            hold, problem = hold.delayed_by(problem.message), None  # the fleet lacks only the extra replica

        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in plan.verdicts}
        if plan.verdicts and all(
            now < self._first_seen[uid] + _UNREPORTED_SECONDS
            and not (verdict.phase.is_final or verdict.failure)
            for uid, verdict in plan.verdicts.items()
        ):
            return False

        # The fleet's goes first, so that whoever sees a sync complete also sees the fleet at that version.
        await self._report_fleet(fleet, seen, replicas, workloads.spec_hash, problem, hold, now)
        for sync in seen.open_syncs:
            status = build_sync_status(sync, plan.verdicts[sync.metadata.uid], replicas, now)
            await self._writer.write_sync(sync, status, now)
        return True

    async def _keep_workloads(
        self,
        applier: ChildApplier,
        fleet: RolloutReplica,
        workloads: Workloads,
        hold: Hold | None,
        seen: Observation,
        replicas: Sequence[ReplicaView],
        now: float,
    ) -> Problem | None:
        device, stateful_set = fleet.spec.engine.device, workloads.stateful_set
        if stateful_set is None:
            return Problem(
                "InvalidSpec", f"Set spec.engine.image, or engineImages.{device} in the chart's values."
            )
        pods = hold.replicas * fleet.spec.parallelism.nodes if hold else fleet.spec.pods
        stateful_set = replace(
            stateful_set, manifest=merge(stateful_set.manifest, {"spec": {"replicas": pods}})
        )
        try:
            if workloads.claim_template:
                await applier.keep_claim_template(workloads.claim_template, now)
            for child in (*workloads.network, stateful_set, *workloads.rest):
                await applier.keep(child, seen.children)
        except Blocked as blocked:
            return blocked.problem

        if applier.is_settled(stateful_set, seen.children):
            for pod in plan_replacements(
                fleet.spec, workloads.spec_hash, replicas, hold.spared if hold else ()
            ):
                await self._replace_pod(fleet, pod, now)
        if sum(len(replica.pods) for replica in replicas) < pods and stateful_set.key in seen.children:
            return await applier.pod_creation_problem(seen.children[stateful_set.key])
        return None

    async def _replace_pod(self, fleet: RolloutReplica, pod: PodView, now: float) -> None:
        await self._kube.delete(kinds.POD, fleet.metadata.namespace, pod.name, pod.uid)
        self._deleted.add(pod.uid)
        event = Event(
            "Replacing", f"Pod {pod.name} was made from an earlier spec, or has another commit of the model."
        )
        await self._writer.post(kinds.ROLLOUT_REPLICA, fleet.metadata, [event], now)

    async def _report_fleet(
        self,
        fleet: RolloutReplica,
        seen: Observation,
        replicas: Sequence[ReplicaView],
        spec_hash: str,
        problem: Problem | None,
        hold: Hold | None,
        now: float,
    ) -> None:
        gateways = [pod for pod in seen.pods if not pod.is_replica]
        status = build_fleet_status(
            fleet,
            replicas,
            gateways,
            targets=self._ledger,
            spec_hash=spec_hash,
            problem=problem,
            hold=hold,
            now=now,
        )
        await self._writer.write_fleet(fleet, status, now)

    async def _report_blocked_syncs(self, seen: Observation, problem: Problem | None, now: float) -> None:
        """Without `problem`, the fleet does not exist."""
        for sync in seen.open_syncs:
            if problem:
                phase = sync.status.phase or SyncPhase.PENDING
                verdict = Verdict(phase, problem.reason, problem.message, failure=read_withdrawal(sync))
            else:
                verdict = judge_without_fleet(sync, now)
            await self._writer.write_sync(sync, build_sync_status(sync, verdict, (), now), now)
