"""One pass over a fleet: observe, plan, act, report."""

import time
from collections.abc import Callable, Sequence

import aiohttp

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import SyncPhase
from rollout_fleet.controller import children
from rollout_fleet.controller.events import Event
from rollout_fleet.controller.fleet_status import build_fleet_status
from rollout_fleet.controller.keeper import Blocked, Keeper
from rollout_fleet.controller.links import AgentLinks
from rollout_fleet.controller.rollout_plan import adopt_proven, find_floor, plan_directives
from rollout_fleet.controller.settings import Settings
from rollout_fleet.controller.status_writer import StatusWriter
from rollout_fleet.controller.sync_plan import FleetFacts, Verdict, judge_without_fleet, plan_syncs
from rollout_fleet.controller.sync_status import build_sync_status, find_expired
from rollout_fleet.controller.update_plan import find_stuck, plan_replacements
from rollout_fleet.controller.views import Observation, PodView, Problem, ReplicaView
from rollout_fleet.controller.workloads import Workloads
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.protocol.ledger import Ledger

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
        self._keeper: Keeper | None = None
        self._ledger: Ledger | None = None
        self._deleted: set[tuple[str, bool]] = set()
        self._expired: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._workloads: Workloads | None = None

    def close(self) -> None:
        self._links.close()

    async def reconcile(self, seen: Observation) -> None:
        now = time.time()
        seen = self._writer.freshen(seen, now)
        fleet = seen.fleet
        self._deleted &= {(pod.uid, pod.terminating) for pod in seen.pods}
        self._expired &= {sync.metadata.uid for sync in seen.syncs}
        if fleet is None or fleet.metadata.deletion_timestamp:
            self._links.close()
            await self._report_blocked_syncs(seen, None, now)
        else:
            if self._keeper is None or self._keeper.uid != fleet.metadata.uid:
                self._keeper, self._ledger = Keeper(self._kube, fleet), None
            try:
                if not await self._reconcile_fleet(self._keeper, fleet, seen, now):
                    return
            except Blocked as blocked:
                replicas = [ReplicaView(crew[0], followers=tuple(crew[1:])) for crew in seen.crews]
                await self._report_fleet(fleet, seen, replicas, "", blocked.problem, now)
                await self._report_blocked_syncs(seen, blocked.problem, now)
        for expired in (sync.metadata for sync in find_expired(seen.syncs, now)):
            if expired.uid not in self._expired:
                await self._kube.delete(kinds.WEIGHT_SYNC, expired.namespace, expired.name, expired.uid)
                self._expired.add(expired.uid)

    async def _reconcile_fleet(
        self, keeper: Keeper, fleet: RolloutReplica, seen: Observation, now: float
    ) -> bool:
        """Returns False if all writes that can wait should, because a sync has only just begun."""
        token = await keeper.token(fleet, now)
        self._ledger = self._ledger or await keeper.read_ledger()
        replicas = await self._links.observe(seen.crews, token)

        ledger = adopt_proven(self._ledger, replicas, now)
        floor = find_floor(ledger, replicas, now)
        plan = plan_syncs(seen.open_syncs, FleetFacts(fleet, ledger, floor, replicas, now))

        # The target is saved before any agent hears of it.
        await keeper.keep(children.build_ledger(fleet, ledger), seen.children)
        self._ledger = ledger
        self._links.direct(plan_directives(fleet.spec, ledger, plan.candidate, floor, replicas))
        workloads = self._workloads = Workloads.of(fleet, token, self._settings, self._workloads)
        problem = await self._keep_workloads(keeper, fleet, workloads, seen, replicas, now)

        self._first_seen = {uid: self._first_seen.get(uid, now) for uid in plan.verdicts}
        if plan.verdicts and all(
            now < self._first_seen[uid] + _UNREPORTED_SECONDS and not verdict.phase.is_final
            for uid, verdict in plan.verdicts.items()
        ):
            return False

        # The fleet's goes first, so that whoever sees a sync complete also sees the fleet at that version.
        await self._report_fleet(fleet, seen, replicas, workloads.spec_hash, problem, now)
        for sync in seen.open_syncs:
            status = build_sync_status(sync, plan.verdicts[sync.metadata.uid], replicas, now)
            await self._writer.write_sync(sync, status, now)
        return True

    async def _keep_workloads(
        self,
        keeper: Keeper,
        fleet: RolloutReplica,
        workloads: Workloads,
        seen: Observation,
        replicas: Sequence[ReplicaView],
        now: float,
    ) -> Problem | None:
        device, stateful_set = fleet.spec.engine.device, workloads.stateful_set
        if stateful_set is None:
            return Problem(
                "InvalidSpec", f"Set spec.engine.image, or engineImages.{device} in the chart's values."
            )
        try:
            if workloads.claim_template:
                await keeper.keep_claim_template(workloads.claim_template, now)
            for child in (*workloads.network, stateful_set, *workloads.rest):
                await keeper.keep(child, seen.children)
        except Blocked as blocked:
            return blocked.problem

        if keeper.is_settled(stateful_set, seen.children):
            for pod in plan_replacements(fleet.spec, workloads.spec_hash, replicas):
                event = Event("Replacing", f"Pod {pod.name} was made from an earlier spec.")
                await self._delete_pod(fleet, pod, event, now)
        for pod in find_stuck(replicas, now):
            message = f"The node of pod {pod.name} did not remove it, and is taken to be dead."
            await self._delete_pod(fleet, pod, Event("NodeLost", message, warning=True), now)
        if (
            sum(len(replica.pods) for replica in replicas) < fleet.spec.pods
            and stateful_set.key in seen.children
        ):
            return await keeper.pod_creation_problem(seen.children[stateful_set.key])
        return None

    async def _delete_pod(self, fleet: RolloutReplica, pod: PodView, why: Event, now: float) -> None:
        """A finalizer may hold a pod for any time, and one try is all that helps."""
        if (pod.uid, pod.terminating) not in self._deleted:
            await self._kube.delete(
                kinds.POD, fleet.metadata.namespace, pod.name, pod.uid, force=pod.terminating
            )
            self._deleted.add((pod.uid, pod.terminating))
            await self._writer.post(kinds.ROLLOUT_REPLICA, fleet.metadata, [why], now)

    async def _report_fleet(
        self,
        fleet: RolloutReplica,
        seen: Observation,
        replicas: Sequence[ReplicaView],
        spec_hash: str,
        problem: Problem | None,
        now: float,
    ) -> None:
        gateways = [pod for pod in seen.pods if not pod.is_replica]
        target = self._ledger.target.version if self._ledger else fleet.status.target
        status = build_fleet_status(
            fleet, replicas, gateways, target=target, spec_hash=spec_hash, problem=problem, now=now
        )
        await self._writer.write_fleet(fleet, status, now)

    async def _report_blocked_syncs(self, seen: Observation, problem: Problem | None, now: float) -> None:
        """Without `problem`, the fleet does not exist."""
        for sync in seen.open_syncs:
            if problem:
                verdict = Verdict(sync.status.phase or SyncPhase.PENDING, problem.reason, problem.message)
            else:
                verdict = judge_without_fleet(sync, now)
            await self._writer.write_sync(sync, build_sync_status(sync, verdict, (), now), now)
