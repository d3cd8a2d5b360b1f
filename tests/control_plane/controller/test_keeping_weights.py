"""A fleet with no store, whose pods hold the only copy of the trained weights."""

import re

from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import save_toy
from tests.support.waiting import eventually

EDIT = {"spec": {"engine": {"maxNumSeqs": 64}}}


def start_trained(simulated, tmp_path):
    """The trainer has gone, so nothing but the operator keeps its weights."""
    fleet = simulated.start(1, weightStore=None)
    with simulated.connect() as trainer:
        trainer.begin(save_toy(tmp_path / "trained", 7), version=7)
    return fleet


def pods(kubectl):
    return [pod["metadata"] for pod in kubectl.list("pods", "app.kubernetes.io/component=replica")]


def test_an_edit_of_the_only_pod_hands_the_weights_over(kubectl, simulated, tmp_path):
    fleet = start_trained(simulated, tmp_path)
    (before,) = pods(kubectl)
    kubectl.patch("rr", "policy", EDIT)
    eventually(lambda: kubectl.condition("rr", "policy", "HoldingWeights").get("reason") == "HandingOver")
    eventually(lambda: len(pods(kubectl)) == 2)
    assert (pods(kubectl)[0]["uid"], fleet.status().holds("Ready")) == (before["uid"], True)

    eventually(
        lambda: (
            simulated.run_pods() or (len(pods(kubectl)) == 1 and not fleet.status().holds("HoldingWeights"))
        )
    )
    (after,) = pods(kubectl)
    assert (after["name"], after["uid"] != before["uid"]) == ("policy-0", True)
    simulated.cut_off("policy-1")
    assert fleet.generate([1, 2, 3], max_tokens=4)[0][0].sampled_ids == cold_tokens(7, 4)


def test_a_scale_down_to_zero_waits_until_the_user_gives_the_weights_up(kubectl, simulated, tmp_path):
    start_trained(simulated, tmp_path)
    kubectl("scale", "rr/policy", "--replicas=0")
    held = eventually(lambda: kubectl.condition("rr", "policy", "HoldingWeights"))
    assert (held["reason"], kubectl.get("statefulset", "policy")["spec"]["replicas"]) == ("NoSuccessor", 1)
    assert held["message"] in kubectl.condition("rr", "policy", "Ready")["message"]
    eventually(lambda: ("Warning", "NoSuccessor") in kubectl.events("policy"))

    kubectl.run(*re.search(r"kubectl [^)]*", held["message"])[0].split())
    eventually(lambda: not pods(kubectl))

    kubectl("scale", "rr/policy", "--replicas=1")
    lost = eventually(lambda: simulated.run_pods() or kubectl.condition("rr", "policy", "WeightsLost"))
    assert "Version 1:7 is in no store, and no replica holds it." in lost["message"]
