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
from rollout_fleet.controller.sync_status import build_sync_status, has_outlived_ttl
from rollout_fleet.controller.update_plan import find_stuck, plan_replacements
from rollout_fleet.controller.views import Observation, PodView, Problem, ReplicaView
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.protocol.ledger import Ledger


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

    def close(self) -> None:
        self._links.close()

    async def reconcile(self, seen: Observation) -> None:
        now = time.time()
        seen = self._writer.freshen(seen, now)
        fleet = seen.fleet
        self._deleted &= {(pod.uid, pod.terminating) for pod in seen.pods}
        if fleet is None or fleet.metadata.deletion_timestamp:
            self._links.close()
            await self._report_blocked_syncs(seen, None, now)
        else:
            if self._keeper is None or self._keeper.uid != fleet.metadata.uid:
                self._keeper, self._ledger = Keeper(self._kube, fleet), None
            try:
                await self._reconcile_fleet(self._keeper, fleet, seen, now)
            except Blocked as blocked:
                replicas = [ReplicaView(crew[0], followers=tuple(crew[1:])) for crew in seen.crews]
                await self._report_fleet(fleet, seen, replicas, "", blocked.problem, now)
                await self._report_blocked_syncs(seen, blocked.problem, now)
        for expired in (sync.metadata for sync in seen.syncs if has_outlived_ttl(sync, now)):
            await self._kube.delete(kinds.WEIGHT_SYNC, expired.namespace, expired.name, expired.uid)

    async def _reconcile_fleet(
        self, keeper: Keeper, fleet: RolloutReplica, seen: Observation, now: float
    ) -> None:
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
        problem = await self._keep_workloads(keeper, fleet, token, seen, replicas, now)

        # The fleet's goes first, so that whoever sees a sync complete also sees the fleet at that version.
        await self._report_fleet(fleet, seen, replicas, children.spec_hash(fleet, token), problem, now)
        for sync in seen.open_syncs:
            status = build_sync_status(sync, plan.verdicts[sync.metadata.uid], replicas, now)
            await self._writer.write_sync(sync, status, now)

    async def _keep_workloads(
        self,
        keeper: Keeper,
        fleet: RolloutReplica,
        token: str,
        seen: Observation,
        replicas: Sequence[ReplicaView],
        now: float,
    ) -> Problem | None:
        device = fleet.spec.engine.device
        image = fleet.spec.engine.image or self._settings.engine_images.get(device)
        if not image:
            return Problem(
                "InvalidSpec", f"Set spec.engine.image, or engineImages.{device} in the chart's values."
            )
        stateful_set = children.build_stateful_set(fleet, token, image, self._settings)
        gateway = children.build_gateway(fleet, token, self._settings)
        try:
            if claim_template := children.build_claim_template(fleet):
                await keeper.keep_claim_template(claim_template, now)
            for child in (
                *children.build_services(fleet),
                stateful_set,
                gateway,
                *children.build_budgets(fleet),
            ):
                await keeper.keep(child, seen.children)
        except Blocked as blocked:
            return blocked.problem

        if keeper.is_settled(stateful_set, seen.children):
            for pod in plan_replacements(fleet.spec, children.spec_hash(fleet, token), replicas):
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
