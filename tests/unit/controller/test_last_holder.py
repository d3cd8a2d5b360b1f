"""Which pods the operator spares, and how many it runs, while the weights are in no store."""

import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.controller.plan.holder_plan import DISCARD_ANNOTATION, find_lost_weights, plan_hold
from rollout_fleet.controller.plan.update_plan import plan_replacements
from rollout_fleet.controller.plan.views import PodView, Problem, ReplicaView
from rollout_fleet.protocol.replica import BASE_UPDATE, AgentStatus, Failure, WeightUpdate

TARGET = WeightUpdate("target", WeightVersion(2, 7), "upload:///2-7", "digest")
EARLIER = WeightUpdate("earlier", WeightVersion(2, 6), "upload:///2-6", "other digest")
TRANSFERRED = replace(TARGET, uri="transfer:///group")
MISSING = {TARGET.id: Failure("StagingFailed", "It was uploaded to another replica.")}

STATUSES = {
    "serving": AgentStatus(proven=TARGET, in_rotation=True, staged={TARGET.id: "digest"}),
    "crashed": AgentStatus(proven=TARGET),
    "staged": AgentStatus(staged={TARGET.id: "digest"}),
    "behind": AgentStatus(proven=EARLIER, failures=MISSING),
    "damaged": AgentStatus(proven=TARGET, failures=MISSING),
    "starting": AgentStatus(),
    "empty": AgentStatus(failures=MISSING),
    "silent": None,
    "pending": None,
}


def build_replicas(*descriptions):
    """Each is a spec hash, a key of STATUSES and perhaps "terminating", as in "old serving"."""
    replicas = []
    for index, (spec_hash, state, *rest) in enumerate(map(str.split, descriptions)):
        url = None if state == "pending" else "http://127.0.0.1:8080"
        pod = PodView(
            f"policy-{index}", str(index), agent_url=url, spec_hash=spec_hash, terminating=bool(rest)
        )
        replicas.append(ReplicaView(pod, STATUSES[state]))
    return replicas


def build_fleet(discard=None, **spec):
    annotations = {DISCARD_ANNOTATION: discard} if discard else {}
    metadata = {"name": "policy", "namespace": "rl", "creationTimestamp": 0, "annotations": annotations}
    return RolloutReplica(metadata=metadata, spec={"model": "m"} | spec)


def plan(fleet, replicas, target=TARGET):
    """Returns the size of the StatefulSet, the numbers of the pods to delete, and the reason to hold."""
    hold = plan_hold(fleet, target, "new", replicas)
    deleted = plan_replacements(fleet.spec, "new", replicas, hold.spared if hold else ())
    size = hold.replicas if hold else fleet.spec.replicas
    return size, [int(pod.uid) for pod in deleted], hold and hold.why.reason


HANDING, STUCK = "HandingOver", "NoSuccessor"
ALL_AT_ONCE = {"replicas": 3, "updateStrategy": {"maxUnavailable": "100%"}}
CASES = {
    "nothing changes": ({}, ["new serving"], (1, [], None)),
    "the only pod is edited": ({}, ["old serving"], (2, [], HANDING)),
    "its stand-in starts": ({}, ["old serving", "new silent"], (2, [], HANDING)),
    "its stand-in has the files": ({}, ["old serving", "new staged"], (2, [], HANDING)),
    "its stand-in serves": ({}, ["old serving", "new serving"], (2, [0], HANDING)),
    "it is going": ({}, ["old serving terminating", "new serving"], (2, [], HANDING)),
    "its successor starts": ({}, ["new starting", "new serving"], (2, [], HANDING)),
    "its successor serves": ({}, ["new serving", "new serving"], (1, [], None)),
    "a bad edit is mended": ({}, ["old serving", "bad pending"], (2, [1], HANDING)),
    "a bad edit is undone": ({}, ["new serving", "bad pending"], (1, [1], None)),
    "only its engine is down": ({}, ["old crashed"], (2, [], HANDING)),
    "it does not answer": ({}, ["old silent"], (2, [], HANDING)),
    "none answers": ({"replicas": 2}, ["old silent", "old silent"], (3, [], HANDING)),
    "a trainer fills the stand-in": ({}, ["old silent", "new serving"], (2, [0], HANDING)),
    "it has only an earlier version": ({}, ["old behind"], (2, [], HANDING)),
    "its copy is damaged": ({}, ["old damaged"], (1, [0], None)),
    "it never had the weights": ({}, ["old empty"], (1, [0], None)),
    "it never ran": ({}, ["old pending"], (1, [0], None)),
    "all may go at once": (ALL_AT_ONCE, ["old serving"] * 3, (3, [1, 2], HANDING)),
    "a new pod serves": (ALL_AT_ONCE, ["old serving", "new serving", "new starting"], (3, [0], None)),
    "the one that serves stays": ({"replicas": 2}, ["old crashed", "old serving"], (2, [0], HANDING)),
    "a scale-down leaves a holder": ({}, ["new serving"] * 3, (1, [], None)),
    "a scale-down leaves none": ({}, ["new starting", "new serving", "new serving"], (2, [], HANDING)),
    "a scale-down to zero": ({"replicas": 0}, ["new serving"] * 3, (1, [], STUCK)),
    "a hybrid fleet is resized": (
        {"hybrid": {"trainer": {"image": "t"}}},
        ["old serving"] * 2,
        (2, [], STUCK),
    ),
}


@pytest.mark.parametrize(("spec", "replicas", "expected"), CASES.values(), ids=CASES)
def test_the_last_holder_is_never_deleted(spec, replicas, expected):
    assert plan(build_fleet(**spec), build_replicas(*replicas)) == expected


@pytest.mark.parametrize("target", [BASE_UPDATE, replace(TARGET, uri="s3://bucket/7")])
def test_weights_that_can_be_read_again_hold_nothing_up(target):
    assert plan(build_fleet(), build_replicas("old serving"), target) == (1, [0], None)


def test_weights_from_a_direct_transfer_are_kept_with_no_stand_in():
    (replica,) = build_replicas("old serving")
    holder = ReplicaView(replica.pod, AgentStatus(proven=TRANSFERRED, in_rotation=True))

    assert plan(build_fleet(), [holder], TRANSFERRED) == (1, [], STUCK)


def test_a_replica_of_several_pods_is_spared_whole():
    pods = [replica.pod for replica in build_replicas("old serving", "old silent")]
    replica = ReplicaView(pods[0], STATUSES["serving"], followers=(pods[1],))

    assert plan(build_fleet(parallelism={"tensor": 2, "nodes": 2}), [replica]) == (2, [], HANDING)


@pytest.mark.parametrize(("state", "expected"), [("crashed", (2, [], HANDING)), ("serving", (1, [], None))])
def test_a_replica_whose_follower_was_made_anew_is_held_only_until_it_serves(state, expected):
    """The template changes with no change of the spec, by an upgrade or once the hub commit is known."""
    leader = PodView("policy-0", "0", spec_hash="new", revision="earlier", created=1)
    follower = PodView("policy-1", "1", spec_hash="new", revision="later", created=2)
    replica = ReplicaView(leader, STATUSES[state], followers=(follower,))

    assert plan(build_fleet(parallelism={"tensor": 2, "nodes": 2}), [replica]) == expected


@pytest.mark.parametrize(
    ("discard", "is_given_up"),
    [("2:7", True), ("2", True), ("3:0", True), ("2:6", False), ("2:0", False), ("1", False), ("yes", False)],
)
def test_the_user_gives_up_weights_by_naming_them(discard, is_given_up):
    expected = (1, [0], None) if is_given_up else (2, [], HANDING)

    assert plan(build_fleet(discard), build_replicas("old serving")) == expected


def test_a_hold_says_why_the_stand_in_does_not_start_and_how_to_give_up():
    problem = Problem("Unschedulable", "Insufficient nvidia.com/gpu.")
    stand_in = ReplicaView(PodView("policy-1", "1", spec_hash="new", problem=problem))

    message = plan_hold(build_fleet(), TARGET, "new", [*build_replicas("old serving"), stand_in]).why.message

    assert "Pod policy-0 holds version 2:7" in message
    assert f"kubectl annotate -n rl rr/policy --overwrite {DISCARD_ANNOTATION}=2:7" in message
    assert problem.message in message


def test_a_hold_says_why_the_stand_in_cannot_take_the_weights():
    hold = plan_hold(build_fleet(), TARGET, "new", build_replicas("old serving", "new empty"))

    assert f"Pod policy-1 cannot take them: {MISSING[TARGET.id].message}" in hold.why.message


@pytest.mark.parametrize(
    ("states", "is_lost"),
    [
        (["empty"], True),
        (["empty", "silent", "behind"], True),
        (["empty", "staged"], False),
        (["empty", "crashed"], False),
        (["starting"], False),
        (["pending"], False),
    ],
)
def test_weights_are_lost_once_a_replica_has_asked_for_them_in_vain(states, is_lost):
    replicas = build_replicas(*(f"new {state}" for state in states))

    assert bool(find_lost_weights(TARGET, replicas)) == is_lost
    assert find_lost_weights(replace(TARGET, uri="s3://bucket/7"), replicas) is None


def test_a_silent_replica_is_not_said_to_have_lost_the_weights():
    lost = find_lost_weights(TARGET, build_replicas("old silent", "new empty"))

    assert "no replica that answers holds it" in lost.message
