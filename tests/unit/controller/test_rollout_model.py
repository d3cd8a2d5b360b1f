"""The operator's plans and the agent's state machine together, with messages between them arriving late.

Hypothesis chooses the order of events.
"""

import itertools
from datetime import UTC, datetime

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rollout_fleet import WeightVersion
from rollout_fleet.agent.state.machine import SpecPushed, step
from rollout_fleet.agent.state.plan import next_action, next_to_stage
from rollout_fleet.agent.state.status import build_agent_status
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.weight_sync import SyncPhase, WeightSync
from rollout_fleet.controller.plan.rollout_plan import adopt_proven, find_min_version, plan_agent_specs
from rollout_fleet.controller.plan.sync_plan import plan_syncs
from rollout_fleet.controller.plan.sync_verdicts import FleetFacts
from rollout_fleet.controller.plan.views import SILENCE_SECONDS, PodView, ReplicaView
from rollout_fleet.controller.status.sync_status import build_sync_status
from rollout_fleet.protocol.replica import BASE_UPDATE, AgentStatus, Failure, Push, WeightUpdate
from rollout_fleet.protocol.target_history import TargetHistory
from tests.support import replica_states as states

REPLICAS, MAX_PAUSED, NOW = 4, 2, 1000
CREATED = datetime.fromtimestamp(NOW, UTC)
_generations = itertools.count(1)
any_replica = st.integers(0, REPLICAS - 1)


class Agent:
    def __init__(self, name):
        self.pod = PodView(name, name, ready=True)
        self.state = states.started()
        self.heard = build_agent_status(self.state, idle=True)
        self.desired = self.sent = None
        self.served = []
        self.in_transit = None
        self.is_cut_off = False
        self.unknown_permissions = frozenset()

    def view(self):
        sent, heard = self.sent and self.sent.agent_spec, self.heard and self.heard.agent_spec
        return ReplicaView(
            self.pod,
            None if self.is_cut_off else self.heard,
            tuple(filter(None, (self.desired, sent, heard))),
            self.heard if self.is_cut_off else None,
            silent_seconds=SILENCE_SECONDS + 1 if self.is_cut_off else 0,
            unknown_permissions=self.unknown_permissions,
        )

    def send(self):
        if self.is_cut_off or self.heard is None:
            return
        if self.sent is None or (self.heard.push == self.sent and self.sent.agent_spec != self.desired):
            self.sent = self.in_transit = Push(next(_generations), self.desired)

    def receive(self):
        """A push that was under way when the link broke may still arrive."""
        if self.in_transit:
            self.state = step(self.state, SpecPushed(self.in_transit))

    def work(self):
        """Does one step. Versions divisible by 5 fail their proof."""
        state = self.state
        if state.swap:
            version = state.swap.update.version
            if version.version and version.version % 5 == 0:
                self.state = states.with_swap_reverted(state, Failure("ProofFailed", "It differs."))
            else:
                self.state = states.with_swap_finished(state)
                self.served.append(version)
        elif action := next_action(state, idle=True):
            self.state = states.with_swap_started(state, action.update)
        elif update := next_to_stage(state):
            self.state = states.with_staged(state, update)

    def tell(self):
        if not self.is_cut_off:
            self.heard = build_agent_status(self.state, idle=True)
            if self.sent and self.heard.push == self.sent:
                self.unknown_permissions = frozenset()


class Rollout(RuleBasedStateMachine):
    @initialize()
    def start(self):
        store = {"uri": "file:///w", "claimName": "w"}
        spec = {
            "model": "m",
            "replicas": REPLICAS,
            "weightStore": store,
            "syncDefaults": {"maxPaused": MAX_PAUSED},
        }
        self.fleet = RolloutReplica(metadata={"name": "policy", "creationTimestamp": CREATED}, spec=spec)
        self.agents = [Agent(f"policy-{index}") for index in range(REPLICAS)]
        self.targets, self.syncs, self.deleted, self.contents = TargetHistory(), {}, set(), {}
        self.now = NOW
        self.settle()

    @rule(step=st.integers(-1, 3))
    def post_sync(self, step):
        version = max(1, max((sync.spec.version for sync in self.syncs.values()), default=0) + step)
        uid = f"sync-{len(self.syncs):03}"
        source = {"uri": f"file:///w/{uid}"}
        spec = {
            "rolloutReplicaRef": {"name": "policy"},
            "epoch": self.fleet.epoch,
            "version": version,
            "source": source,
        }
        self.syncs[uid] = WeightSync(
            metadata={"name": uid, "uid": uid, "creationTimestamp": datetime.fromtimestamp(self.now, UTC)},
            spec=spec,
        )

    @rule()
    def delete_the_last_sync(self):
        self.deleted.update(list(self.syncs)[-1:])

    @rule()
    def claim_epoch(self):
        annotations = {"rolloutfleet.dev/epoch": str(self.fleet.epoch + 1)}
        metadata = self.fleet.metadata.model_copy(update={"annotations": annotations})
        self.fleet = self.fleet.model_copy(update={"metadata": metadata})

    @rule()
    def reconcile(self):
        replicas = [agent.view() for agent in self.agents]
        self.targets = adopt_proven(self.targets, replicas, self.now)
        min_version = find_min_version(self.targets, replicas, self.now)
        still_open = self.open_syncs()
        plan = plan_syncs(still_open, FleetFacts(self.fleet, self.targets, min_version, replicas, self.now))
        agent_specs = plan_agent_specs(self.fleet.spec, self.targets, plan.candidate, min_version, replicas)
        for agent in self.agents:
            agent.desired = agent_specs[agent.pod.uid]
            agent.send()
        for sync in still_open:
            status = build_sync_status(sync, plan.verdicts[sync.metadata.uid], replicas, self.now)
            self.syncs[sync.metadata.uid] = sync.model_copy(update={"status": status})

    @rule(
        moves=st.lists(
            st.tuples(any_replica, st.sampled_from([Agent.receive, Agent.work, Agent.tell])), min_size=4
        )
    )
    def let_some_agents_move(self, moves):
        for index, move in moves:
            move(self.agents[index])
            self.no_more_than_max_paused_swap_at_once()

    @rule(idle=st.sets(any_replica, max_size=2))
    def let_a_round_pass(self, idle=()):
        self.reconcile()
        for move in (Agent.receive, Agent.work, Agent.tell):
            for index in set(range(REPLICAS)).difference(idle):
                move(self.agents[index])

    def open_syncs(self):
        return [sync for uid, sync in self.syncs.items() if not sync.finished and uid not in self.deleted]

    def settle(self):
        """Lets rounds pass until one changes nothing."""
        for _ in range(30):
            before = self.snapshot()
            self.let_a_round_pass()
            self.no_more_than_max_paused_swap_at_once()
            if self.snapshot() == before:
                return

    def snapshot(self):
        return self.targets, dict(self.syncs), [dict(vars(agent)) for agent in self.agents]

    @invariant()
    def no_more_than_max_paused_swap_at_once(self):
        assert sum(bool(agent.state.swap) and agent.state.in_rotation for agent in self.agents) <= MAX_PAUSED

    @invariant()
    def only_one_replica_swaps_to_a_version_that_none_has_proven(self):
        proven = {version for agent in self.agents for version in agent.served}
        swapping = [agent.state.swap.update.id for agent in self.agents if agent.state.swap]
        unproven = [uid for uid in swapping if self.syncs[uid].version not in proven]
        assert len(unproven) == len(set(unproven))

    @invariant()
    def a_version_has_one_content(self):
        for proven in (agent.state.proven for agent in self.agents):
            assert self.contents.setdefault(proven.version, proven.digest) == proven.digest

    @invariant()
    def no_replica_goes_back(self):
        assert all(agent.served == sorted(agent.served) for agent in self.agents)

    @invariant()
    def status_tells_the_truth(self):
        for uid, sync in self.syncs.items():
            if sync.status.phase is SyncPhase.COMPLETE:
                assert all(agent.served[-1] >= sync.version for agent in self.agents)
            if sync.status.phase is SyncPhase.FAILED:
                assert all(agent.state.proven.id != uid for agent in self.agents)

    def teardown(self):
        if hasattr(self, "agents"):
            self.settle()
            self.status_tells_the_truth()
            assert not self.open_syncs()
            assert {agent.served[-1] for agent in self.agents} == {self.targets.target.version}


TestRollout = Rollout.TestCase
TestRollout.settings = settings(max_examples=60, stateful_step_count=60)


class RolloutUnderFaults(Rollout):
    """Links break for longer than the operator waits, deadlines pass, and operators and agents restart."""

    @rule(index=any_replica)
    def cut_or_mend_a_link(self, index):
        self.agents[index].is_cut_off ^= True

    @rule(then=st.sampled_from(["claim_epoch", "pass_a_deadline"]), restart=st.booleans())
    def lose_a_canary(self, then, restart):
        """The order of events that matters most is too long to come up by chance."""
        self.post_sync(1)
        for _ in range(3):
            self.let_a_round_pass()
            if canaries := [agent for agent in self.agents if agent.state.swap]:
                canaries[0].is_cut_off = True
                break
        if restart:
            self.restart_the_operator()
        getattr(self, then)()
        self.reconcile()

    @rule()
    def pass_a_deadline(self):
        self.now += 700

    @rule()
    def restart_the_operator(self):
        for agent in self.agents:
            agent.desired = agent.sent = agent.heard = None
            agent.unknown_permissions = frozenset(sync.metadata.uid for sync in self.open_syncs())
            agent.tell()

    @rule(index=any_replica)
    def restart_an_agent(self, index):
        state = self.agents[index].state
        self.agents[index].state = states.started(state.push, state.proven)

    def no_more_than_max_paused_swap_at_once(self):
        """A replica that is long silent loses its turn, and may still be swapping."""

    only_one_replica_swaps_to_a_version_that_none_has_proven = None
    a_version_has_one_content = None

    @invariant()
    def status_tells_the_truth(self):
        min_version = max(agent.state.agent_spec.min_version for agent in self.agents)
        routed = [each.state.proven.version for each in self.agents if each.state.in_rotation]
        for uid, sync in self.syncs.items():
            if sync.status.phase is SyncPhase.COMPLETE:
                assert all(version >= sync.version for version in routed if version >= min_version)
            if sync.status.phase is SyncPhase.FAILED:
                assert all(agent.state.proven.id != uid for agent in self.agents)

    def teardown(self):
        for agent in getattr(self, "agents", ()):
            agent.is_cut_off = False
        super().teardown()


TestRolloutUnderFaults = RolloutUnderFaults.TestCase
TestRolloutUnderFaults.settings = settings(max_examples=40, stateful_step_count=40)


def test_a_lost_canary_leaves_rotation_before_its_sync_fails_as_a_conflict():
    """A new operator cannot know what the lost canary swaps to, so it lets another prove the same version."""
    model = RolloutUnderFaults()
    model.start()
    model.lose_a_canary("pass_a_deadline", restart=True)
    (canary,) = [agent for agent in model.agents if agent.is_cut_off]
    model.post_sync(0)
    model.settle()
    lost, rival = model.syncs
    assert (canary.state.proven.id, model.targets.target.id) == (lost, rival)

    canary.is_cut_off = False
    canary.tell()
    for _ in range(5):
        if not model.syncs[lost].finished:
            model.let_a_round_pass()

    assert model.syncs[lost].status.condition("Finished").reason == "Conflict"
    assert not (canary.state.in_rotation and canary.state.proven.id == lost)
    model.teardown()


def test_a_stalled_replica_leaves_rotation_even_if_no_sync_lives_to_its_deadline():
    targets = TargetHistory()
    for number in range(1, 101):
        targets = targets.advance(
            WeightUpdate(str(number), WeightVersion(1, number), "file:///w", "digest"), NOW
        )
    stalled = ReplicaView(PodView("policy-0", "0"), AgentStatus(proven=BASE_UPDATE, in_rotation=True))

    assert find_min_version(targets, [stalled], NOW) == WeightVersion(1, 37)
