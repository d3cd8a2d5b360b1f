"""A sync's deadline and `maxPaused`, with the real plans and agent states on a simulated clock."""

import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.agent.state.machine import SpecPushed, step
from rollout_fleet.agent.state.plan import SwapTo, next_action
from rollout_fleet.agent.state.status import build_agent_status
from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.controller.plan.rollout_plan import (
    adopt_proven,
    find_min_version,
    has_rolled_out,
    plan_agent_specs,
)
from rollout_fleet.controller.plan.views import PodView, ReplicaView
from rollout_fleet.protocol.replica import BASE_UPDATE, AgentSpec, AgentStatus, Push, WeightUpdate
from rollout_fleet.protocol.target_history import TargetHistory
from tests.support.replica_states import serving, with_staged, with_swap_finished, with_swap_started

NEW = WeightUpdate("new", WeightVersion(1, 1), "s3://bucket/1", "digest", max_paused=1, timeout=600)
NEVER = 10**6


def roll_out(swap_seconds, unstaged=()):
    """Returns the most replicas that were out at once, and when the sync was complete.

    The clock starts when replica 0 has proven the version. The others take `swap_seconds` each.
    """
    spec, targets = RolloutReplicaSpec(model="m", replicas=len(swap_seconds) + 1), TargetHistory()
    states = [serving(Push(0, AgentSpec()), BASE_UPDATE if index else NEW) for index in range(spec.replicas)]
    began, most_out = {}, 0
    for index in set(range(spec.replicas)).difference(unstaged):
        states[index] = with_staged(states[index], NEW)
    for now in range(0, 5000, 10):
        for index, start in began.items():
            if now == start + swap_seconds[index - 1]:
                states[index] = with_swap_finished(states[index])
        replicas = [
            ReplicaView(
                PodView(f"policy-{index}", str(index)),
                build_agent_status(state, idle=False),
                (state.agent_spec,),
                turn_seconds=now - began.get(index, now),
            )
            for index, state in enumerate(states)
        ]
        targets = adopt_proven(targets, replicas, now)
        min_version = find_min_version(targets, replicas, now)
        if has_rolled_out(NEW, min_version, replicas):
            return most_out, now
        agent_specs = plan_agent_specs(spec, targets, None, min_version, replicas)
        for index, state in enumerate(states):
            state = step(state, SpecPushed(Push(now + 1, agent_specs[str(index)])))
            if not state.swap and next_action(state, idle=False) == SwapTo(NEW):
                state, began[index] = with_swap_started(state, NEW), now
            states[index] = state
        most_out = max(most_out, sum(bool(each.swap) or not each.in_rotation for each in states))
    return most_out, None


def test_replicas_that_wait_for_their_turn_outlast_the_deadline():
    assert roll_out([190] * 7) == (1, 7 * 190)


def test_a_swap_that_never_ends_costs_one_timeout_and_no_other_replica_its_turn():
    assert roll_out([NEVER, 190, 190, 190]) == (2, 610 + 3 * 190 + 10)


def test_a_replica_that_cannot_stage_leaves_rotation_at_the_deadline():
    assert roll_out([190, 190], unstaged=[1]) == (1, 620)


def test_a_used_permission_takes_no_turn_and_ends_with_its_target():
    def view(index, proven, may_swap_to=None):
        told = AgentSpec(NEW, may_swap_to=may_swap_to)
        status = AgentStatus(push=Push(1, told), proven=proven, in_rotation=True, staged={NEW.id: NEW.digest})
        return ReplicaView(PodView(f"policy-{index}", str(index)), status, (told,))

    def permissions(targets):
        replicas = [view(0, NEW, NEW.id), view(1, BASE_UPDATE), view(2, BASE_UPDATE)]
        spec = RolloutReplicaSpec(model="m", replicas=3)
        agent_specs = plan_agent_specs(spec, targets, None, BASE_UPDATE.version, replicas)
        return [agent_spec.may_swap_to for agent_spec in agent_specs.values()]

    targets = TargetHistory().advance(NEW, 0)
    later = replace(NEW, id="later", version=WeightVersion(1, 2))

    assert permissions(targets) == [NEW.id, NEW.id, None]
    assert permissions(targets.advance(later, 0)) == [None, None, None]


@pytest.mark.parametrize("is_ready", [True, False], ids=["its link is cut", "its node is cut off"])
def test_a_sync_is_not_complete_while_no_agent_can_tell_the_gateways_to_avoid_a_silent_replica(is_ready):
    silent = ReplicaView(PodView("policy-0", "0", agent_url="http://127.0.0.1:8080", ready=is_ready))
    agent_status = AgentStatus(push=Push(1, AgentSpec(NEW)), proven=NEW, in_rotation=True)
    told = replace(agent_status, push=Push(2, AgentSpec(NEW, min_version=NEW.version)))

    outcomes = [
        has_rolled_out(NEW, NEW.version, [silent, ReplicaView(PodView("policy-1", "1", ready=True), each)])
        for each in (None, agent_status, told)
    ]

    assert outcomes == [False, False, True]
