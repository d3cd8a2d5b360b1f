"""What a fleet's replicas must agree on: the commit of a hub model, and the formats that they read."""

import pytest

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.plan.revision_plan import adopt_commits
from rollout_fleet.controller.plan.update_plan import plan_replacements
from rollout_fleet.controller.plan.views import FleetPods, PodView, ReplicaView
from rollout_fleet.controller.status.fleet_status import PodOutcome, build_fleet_status
from rollout_fleet.protocol.replica import AgentSpec, AgentStatus, Push
from rollout_fleet.protocol.target_history import TargetHistory


def build_fleet(revision=None, **status):
    spec = {"model": "org/model", "engine": {"revision": revision}}
    return RolloutReplica(metadata={"name": "policy", "creationTimestamp": 0}, spec=spec, status=status)


def replica(loaded, told=None, **pod):
    agent_status = AgentStatus(push=Push(1, AgentSpec(model_revision=told)), model_revision=loaded)
    return ReplicaView(PodView("policy-0", "0", **pod), agent_status)


CASES = {
    "no engine has started": ({}, None, [replica(None)], {}),
    "the first decides": ({}, None, [replica(None), replica("a"), replica("b")], {"": "a"}),
    "the branch has moved": ({"": "a"}, None, [replica("b")], {"": "a"}),
    "the fleet is scaled to zero": ({"": "a"}, None, [], {"": "a"}),
    "the saved history was lost": ({}, None, [replica("b"), replica(None, told="a")], {"": "a"}),
    "an old pod does not speak for a new revision": ({"": "a"}, "v2", [replica("a")], {"": "a"}),
    "a new pod does": (
        {"": "a"},
        "v2",
        [replica("a"), replica("b", model_revision="v2")],
        {"": "a", "v2": "b"},
    ),
    "the old pods are gone": ({"": "a", "v2": "b"}, "v2", [replica("b", model_revision="v2")], {"v2": "b"}),
}


@pytest.mark.parametrize(("before", "revision", "replicas", "after"), CASES.values(), ids=CASES)
def test_each_revision_in_use_keeps_its_first_commit(before, revision, replicas, after):
    assert adopt_commits(TargetHistory(commits=before), build_fleet(revision).spec, replicas).commits == after


@pytest.mark.parametrize(
    ("view", "is_replaced"),
    [
        (replica("a", told="a"), False),
        (replica("b"), False),
        (replica(None, told="a"), False),
        (replica("b", told="a"), True),
        (replica("b", told="a", model_commit="a"), False),
    ],
    ids=["the same", "not told yet", "no engine", "another commit", "a new pod would be no different"],
)
def test_only_a_pod_that_loaded_another_commit_is_replaced(view, is_replaced):
    assert bool(plan_replacements(build_fleet().spec, "", [view])) == is_replaced


@pytest.mark.parametrize(
    ("before", "agents", "after"),
    [
        (None, [], None),
        (None, [(1, 2), (1,)], [1]),
        ([1], [(1, 2), (2, 1)], [1, 2]),
        ([1], [(1, 2), None], [1]),
        ([1, 2], [], [1, 2]),
    ],
)
def test_the_status_lists_the_formats_that_all_agents_read(before, agents, after):
    replicas = [
        ReplicaView(PodView("p", "p"), each and AgentStatus(manifest_formats=each)) for each in agents
    ]
    fleet, pods = build_fleet(manifestFormats=before), FleetPods([], [], "")

    assert (
        build_fleet_status(fleet, pods, replicas, TargetHistory(), PodOutcome(), 0).manifest_formats == after
    )
