"""WeightSyncs through the real operator and API server. The engines are simulated."""

import time

import pytest

from rollout_fleet import WeightVersion
from tests.control_plane.steps import COMPLETE, assert_serves, hold_loads, release_loads
from tests.support.kubectl import sync_manifest
from tests.support.models.toy_weights import save_toy, toy_tensors
from tests.support.waiting import eventually


def loads(simulated):
    return [engine.loads for engine in simulated.engines.values()]


def test_a_sync_completes_and_its_status_has_its_figures(kubectl, simulated):
    fleet = simulated.start(3)
    name = simulated.post_sync(1)
    kubectl("wait", "--for=condition=Complete", f"ws/{name}")

    status = kubectl.get("ws", name)["status"]
    assert (status["phase"], status["replicas"], status["updatedReplicas"]) == ("Complete", 3, 3)
    assert (status["bytes"], status["peerBytes"]) == (52 * 4, 2 * 52 * 4)
    assert status["stepSeconds"].keys() == {"stage", "pause", "load", "reset", "label", "check"}
    assert (status["longestPauseSeconds"] > 0, status["applyMethod"]) == (True, "InPlace")
    assert fleet.status().current == fleet.status().target == WeightVersion(0, 1)
    assert_serves(fleet, WeightVersion(0, 1), 1)
    eventually(lambda: kubectl.events(name) == [("Normal", "Served")])


def test_one_replica_proves_a_version_and_then_max_paused_holds(kubectl, simulated):
    fleet = simulated.start(5)
    hold_loads(simulated)
    name = simulated.post_sync(1, maxPaused="40%")
    eventually(lambda: sum(loads(simulated)))
    time.sleep(0.5)
    assert (sum(loads(simulated)), fleet.status().target) == (1, WeightVersion(0, 0))

    release_loads(simulated, *(name for name, engine in simulated.engines.items() if engine.loads))
    eventually(lambda: sum(loads(simulated)) >= 3)
    time.sleep(0.5)
    assert sum(engine.paused for engine in simulated.engines.values()) == 2
    eventually(lambda: fleet.status().target == WeightVersion(0, 1))
    assert fleet.status().current == WeightVersion(0, 0)
    assert fleet.status().holds("Ready")

    release_loads(simulated)
    assert (simulated.ending(name), loads(simulated)) == (COMPLETE, [1] * 5)


def test_bad_weights_fail_by_name_and_pause_nothing(kubectl, simulated):
    fleet = simulated.start()
    calls = []
    simulated.on_engines(lambda engine: setattr(engine, "on_call", calls.append))
    short = save_toy(simulated.store / "short", tensors=dict(list(toy_tensors(1).items())[:2]))
    cases = [
        (simulated.store / "absent", "MissingWeights", "absent does not exist"),
        (short, "BadWeights", "lacks tensor model.norm.weight"),
        (simulated.store.parent, "OutsideStore", "is outside the fleet's weight store"),
    ]
    for version, (folder, reason, cause) in enumerate(cases, start=1):
        kubectl.apply(sync_manifest(version, f"file://{folder}", timeoutSeconds=4))
        assert simulated.ending(f"policy-0-{version}") == ("Failed", reason)
        assert cause in kubectl.condition("ws", f"policy-0-{version}", "Failed")["message"]

    assert "/pause" not in calls
    eventually(lambda: ("Warning", "BadWeights") in kubectl.events("policy-0-2"))
    assert_serves(fleet, WeightVersion(0, 0), 0)
    assert simulated.ending(simulated.post_sync(4)) == COMPLETE


def test_a_version_that_fails_its_proof_reaches_no_other_replica(simulated):
    fleet = simulated.start(3)
    simulated.on_engines(lambda engine: setattr(engine, "load_fault", "mismatch"))

    assert simulated.ending(simulated.post_sync(1)) == ("Failed", "ProofFailed")
    assert sorted(loads(simulated)) == [0, 0, 2]
    assert_serves(fleet, WeightVersion(0, 0), 0)


def test_weights_that_break_engines_are_tried_on_two_at_most(kubectl, simulated):
    simulated.start(4)
    simulated.on_engines(lambda engine: setattr(engine, "load_fault", "crash"))
    name = simulated.post_sync(1)

    assert simulated.ending(name) == ("Failed", "EngineFailed")
    assert "out of memory" in kubectl.condition("ws", name, "Failed")["message"]
    assert sum(loads(simulated)) == 2
    simulated.on_engines(lambda engine: setattr(engine, "load_fault", None))
    assert simulated.ending(simulated.post_sync(2)) == COMPLETE


def test_order_rollback_and_fencing(kubectl, simulated):
    fleet = simulated.start()
    for version in (7, 10):
        assert simulated.ending(simulated.post_sync(version)) == COMPLETE

    assert simulated.ending(simulated.post_sync(9)) == ("Failed", "Stale")
    assert simulated.ending(simulated.post_sync(10, seed=99, name="other")) == ("Failed", "Conflict")
    assert simulated.ending(simulated.post_sync(10, seed=10, name="again")) == COMPLETE
    assert loads(simulated) == [2, 2]

    assert fleet.rollback(7) == WeightVersion(1, 7)
    assert simulated.ending(simulated.post_sync(11)) == ("Failed", "Fenced")
    assert_serves(fleet, WeightVersion(1, 7), 7)
    eventually(lambda: ("Normal", "NewEpoch") in kubectl.events("policy"))
    assert_serves(fleet, fleet.rollback(0), 0)


def test_syncs_that_come_faster_than_they_complete_end_on_the_newest(simulated):
    fleet = simulated.start()
    hold_loads(simulated)
    names = [simulated.post_sync(1)]
    eventually(lambda: sum(loads(simulated)))
    names += [simulated.post_sync(version) for version in (2, 3, 4)]
    assert [simulated.ending(name)[0] for name in names[1:3]] == ["Superseded"] * 2

    release_loads(simulated)
    assert simulated.ending(names[3]) == COMPLETE
    assert_serves(fleet, WeightVersion(0, 4), 4)


def test_a_sync_applied_again_with_other_weights_never_shares_a_label(kubectl, simulated):
    fleet = simulated.start()
    hold_loads(simulated)
    mistaken = simulated.post_sync(1, seed=8)
    eventually(lambda: sum(loads(simulated)))
    kubectl("delete", "ws", mistaken)
    name = simulated.post_sync(1, seed=9)
    time.sleep(1)
    release_loads(simulated)

    assert simulated.ending(name) == ("Failed", "Conflict")
    eventually(lambda: fleet.status().current == WeightVersion(0, 1))
    assert_serves(fleet, WeightVersion(0, 1), 8)


def test_a_sync_is_not_failed_while_a_silent_replica_may_be_swapping_to_it(kubectl, simulated):
    simulated.start()
    hold_loads(simulated)
    name = simulated.post_sync(1)
    canary = eventually(
        lambda: next((pod for pod, engine in simulated.engines.items() if engine.loads), None)
    )
    simulated.cut_off(canary)
    kubectl("annotate", "rr/policy", "rolloutfleet.dev/epoch=1")
    eventually(lambda: kubectl.condition("ws", name, "Finished").get("reason") == "Withdrawing")
    release_loads(simulated)
    simulated.reconnect(canary)

    assert simulated.ending(name) == COMPLETE


def test_a_new_operator_does_not_fail_a_sync_that_a_silent_replica_has_swapped_to(
    kubectl, simulated, installation
):
    fleet = simulated.start(1)
    hold_loads(simulated)
    name = simulated.post_sync(1)
    eventually(lambda: sum(loads(simulated)))
    with installation.without_operator():
        simulated.cut_off("policy-0")
        release_loads(simulated)
        kubectl("annotate", "rr/policy", "rolloutfleet.dev/epoch=1")
    eventually(lambda: kubectl.condition("ws", name, "Finished").get("reason") in ("Withdrawing", "Fenced"))
    failed = kubectl.condition("ws", name, "Failed")
    assert (failed["status"], failed["reason"]) == ("Unknown", "Fenced")

    simulated.reconnect("policy-0")
    assert simulated.ending(name) == COMPLETE
    assert_serves(fleet, WeightVersion(0, 1), 1)


def test_a_failure_on_the_only_serving_replica_does_not_wait_for_one_that_cannot_serve(simulated):
    fleet = simulated.start()
    simulated.on_engines(
        lambda engine: (setattr(engine, "withholds_answers", True), engine.restart()), "policy-1"
    )
    eventually(lambda: fleet.status().ready_replicas == 1)
    simulated.on_engines(lambda engine: setattr(engine, "load_fault", "crash"), "policy-0")

    assert simulated.ending(simulated.post_sync(5)) == ("Failed", "EngineFailed")
    assert simulated.ending(simulated.post_sync(6)) == COMPLETE


def test_the_target_outlasts_its_sync_the_status_and_the_operator(kubectl, simulated, installation):
    fleet = simulated.start(1)
    name = simulated.post_sync(5, ttlSecondsAfterFinished=0)
    eventually(lambda: kubectl.get("ws", name) is None)
    fleet.scale(0)
    with installation.without_operator():
        kubectl.patch("rr", "policy", {"status": None}, "--subresource=status")
        kubectl("scale", "rr/policy", "--replicas=2")
    simulated.settle()

    assert_serves(fleet, WeightVersion(0, 5), 5)


def test_an_operator_killed_mid_sync_finishes_it_and_serving_goes_on(kubectl, simulated, installation):
    fleet = simulated.start()
    hold_loads(simulated)
    name = simulated.post_sync(1)
    eventually(lambda: sum(loads(simulated)))
    with installation.without_operator():
        kubectl("delete", "configmap", "policy-target")
        release_loads(simulated)
        assert len(fleet.generate([1], max_tokens=4)[0][0].sampled_ids) == 4

    assert (simulated.ending(name), loads(simulated)) == (COMPLETE, [1, 1])
    assert_serves(fleet, WeightVersion(0, 1), 1)


def test_a_replica_that_cannot_be_reached_holds_a_sync_only_until_its_deadline(simulated):
    fleet = simulated.start(3)
    simulated.cut_off("policy-2")
    started = time.monotonic()

    assert simulated.ending(simulated.post_sync(1, timeoutSeconds=3)) == COMPLETE
    assert time.monotonic() - started > 3
    assert_serves(fleet, WeightVersion(0, 1), 1)


def test_a_replica_that_cannot_stage_the_target_shows_why_and_takes_the_next(kubectl, simulated):
    fleet = simulated.start(1)
    assert simulated.ending(simulated.post_sync(1)) == COMPLETE
    save_toy(simulated.store / "step 1 of None", seed=99)
    kubectl("delete", "pod", "policy-0")
    eventually(lambda: simulated.run_pods() or fleet.status().condition("Ready").reason == "Lagging")
    assert "has digest" in fleet.status().condition("Ready").message

    assert simulated.ending(simulated.post_sync(2)) == COMPLETE
    assert_serves(fleet, WeightVersion(0, 2), 2)


@pytest.mark.parametrize(("fleet", "reason"), [("policy", "Timeout"), ("polcy", "FleetNotFound")])
def test_a_sync_that_nobody_can_prove_ends_at_its_deadline(simulated, fleet, reason):
    simulated.start(1).scale(0)

    assert simulated.ending(simulated.post_sync(1, fleet=fleet, timeoutSeconds=1)) == ("Failed", reason)
