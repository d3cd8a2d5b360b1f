"""vLLM's control routes on the gateway, through the real bridge. Calls take turns at two gateways."""

import itertools
import time
from datetime import datetime

import pytest
import requests
import torch
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from tests.control_plane.client.steps import command
from tests.control_plane.steps import served
from tests.support.models.skyrl_deltas import save_delta
from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import LAYOUT, save_toy, toy_tensors
from tests.support.waiting import eventually


def caller(simulated, key):
    """Sends the key as the password in the URL, as these trainers do."""
    urls = itertools.cycle(url.replace("//", f"//run:{key}@") for url in simulated.urls)

    def call(path, status=200, method="POST", **body):
        reply = requests.request(method, next(urls) + path, json=body or None, timeout=60)
        assert reply.status_code == status, reply.text
        return reply.json()

    return call


def new_run_key(kubectl):
    return command(kubectl, "run-key", "policy").removesuffix("\n")


@pytest.fixture
def start(kubectl, simulated, installation):
    def start(takes_transfers=False, with_token=False, **spec):
        simulated.layout = replace(LAYOUT, takes_transfers=takes_transfers)
        fleet = simulated.start(bridge=installation.bridge_url, **spec)
        return fleet, caller(simulated, simulated.token if with_token else new_run_key(kubectl))

    return start


def test_prime_rls_folders_become_syncs_and_a_trainer_that_starts_again_gets_an_epoch(
    kubectl, simulated, start
):
    fleet, call = start()
    for step, seed, name in [(1, 1, (1, 1)), (2, 2, (1, 2)), (2, 3, (2, 2))]:
        call("/pause?mode=keep&clear_cache=false")
        assert call("/is_paused", method="GET") == {"is_paused": True}
        call("/update_weights", weight_dir=str(save_toy(simulated.store / f"step_{step}", seed)))
        call("/resume")
        assert served(fleet) == (WeightVersion(*name), cold_tokens(seed, 3))

    (broken := save_toy(simulated.store / "step_3", 4) / "model.safetensors").write_bytes(b"\xff" * 64)
    call("/pause")
    assert (
        "not a safetensors file"
        in call("/update_weights", 409, weight_dir=str(broken.parent))["error"]["message"]
    )
    assert (
        "only from its store"
        in call("/update_weights", 400, weight_dir=f"{simulated.store}/../x")["error"]["message"]
    )
    call("/resume")
    assert served(fleet) == (WeightVersion(2, 2), cold_tokens(3, 3))
    assert call("/weight_info", method="GET") == {"weight_version": "2", "epoch": 2}
    assert [sync["status"]["phase"] for sync in kubectl.list("ws")] == ["Complete"] * 3 + ["Failed"]


def test_skyrls_calls_make_one_sync_for_each_delta(kubectl, simulated, start):
    fleet, call = start()
    call(
        "/init_weight_transfer_engine",
        init_info={"base_model_path": str(save_toy(simulated.store / "model", 0))},
    )
    for version in (1, 2):
        save_delta(simulated.store / "sync", version, toy_tensors(version - 1), toy_tensors(version))
        info = {"target_version": version, "sync_dir": str(simulated.store / "sync")}
        call("/fetch_weights", **info)
        for path in (
            "/pause?mode=keep",
            "/start_weight_update",
            "/update_weights",
            "/finish_weight_update",
            "/resume",
        ):
            call(path, update_info=info)

    assert (served(fleet), len(kubectl.list("ws"))) == ((WeightVersion(1, 2), cold_tokens(2, 3)), 2)
    assert (fleet.rollback(1), served(fleet)[1]) == (WeightVersion(2, 1), cold_tokens(1, 3))


def test_after_a_transfer_that_broke_off_neither_finish_nor_resume_serves_it(kubectl, simulated, start):
    def begin(seed):
        size = call("/get_world_size", method="GET")["world_size"]
        call("/init_weight_transfer_engine", init_info={"rank_offset": 1, "world_size": size + 1})
        call("/pause?mode=keep")
        call("/start_weight_update")
        call("/update_weights", update_info={"seed": seed})

    fleet, call = start(takes_transfers=True)
    begin(1)
    call("/resume")
    assert served(fleet) == (WeightVersion(0, 0), cold_tokens(0, 3))
    call("/finish_weight_update", 409)

    simulated.settle()
    begin(2)
    assert call("/finish_weight_update")["weight_version"] == "2"
    call("/resume")
    assert served(fleet) == (WeightVersion(1, 2), cold_tokens(2, 3))

    # No copy of version 2 exists, so only a trainer that starts again can bring the engines back.
    simulated.on_engines(lambda engine: engine.restart())
    eventually(lambda: kubectl.condition("rr", "policy", "Ready").get("reason") == "Lagging")
    eventually(lambda: fleet.status().ready_replicas == 0)
    assert "cannot serve" in call("/resume", 409)["error"]["message"]
    assert call("/v1/models", method="GET")["data"]
    eventually(lambda: call("/get_world_size", method="GET")["world_size"] == 2)
    begin(3)
    call("/finish_weight_update")
    call("/resume")
    assert served(fleet) == (WeightVersion(1, 3), cold_tokens(3, 3))


def test_a_trainers_pause_ends_by_itself_and_a_persons_pause_or_a_sleep_does_not(kubectl, simulated, start):
    def spec():
        return kubectl.get("rr", "policy")["spec"]

    fleet, call = start()
    call("/pause")
    assert 200 < datetime.fromisoformat(spec()["pausedUntil"]).timestamp() - time.time() <= 300
    kubectl.patch("rr", "policy", {"spec": {"pausedUntil": "2020-01-01T00:00:00Z"}})
    eventually(lambda: fleet.status().state == "Serving")
    assert served(fleet)[1] == cold_tokens(0, 3)

    fleet.pause()
    call("/pause?mode=keep")
    call("/resume")
    assert (spec()["state"], spec()["pausePolicy"], spec().get("pausedUntil")) == ("Paused", "Abort", None)
    fleet.resume()

    call("/pause")
    call("/sleep?level=2&mode=keep")
    call("/resume")
    assert (spec()["state"], spec().get("pausedUntil")) == ("Asleep", None)
    assert call("/is_sleeping", method="GET") == {"is_sleeping": True}
    call("/wake_up?tags=weights")
    call("/wake_up?tags=kv_cache")
    assert served(fleet)[1] == cold_tokens(0, 3)


CHANGES = {
    **{path: {} for path in ("/pause", "/resume", "/sleep", "/wake_up")},
    **{path: {} for path in ("/start_weight_update", "/finish_weight_update")},
    "/init_weight_transfer_engine": {"init_info": {"rank_offset": 1, "world_size": 3}},
    "/update_weights": {"weight_dir": "/store/step_9"},
    "/fetch_weights": {"target_version": 9, "sync_dir": "/store"},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "/store/step_9"},
}


@pytest.mark.parametrize("with_token", [False, True], ids=["run key", "token"])
def test_after_a_rollback_the_old_trainer_can_change_nothing(kubectl, simulated, start, with_token):
    def folder(step):
        return str(save_toy(simulated.store / f"step_{step}", step))

    fleet, old = start(takes_transfers=True, with_token=with_token)
    assert [old("/update_weights", weight_dir=folder(step))["epoch"] for step in (0, 1, 2)] == [1] * 3
    fleet.rollback(1)
    generation = kubectl.get("rr", "policy")["metadata"]["generation"]

    assert "run-key policy" in old("/update_weights", 403, weight_dir=folder(3))["error"]["message"]
    for path, body in CHANGES.items():
        old(path, 403, **body)
    if not with_token:
        for path in ("/abort_requests", "/reset_prefix_cache", "/v1/completions", "/v1/completions"):
            old(path, 403, prompt=[1])
    assert served(fleet) == (WeightVersion(2, 1), cold_tokens(1, 3))
    assert kubectl.get("rr", "policy")["metadata"]["generation"] == generation

    key = new_run_key(kubectl)
    headers, body = {"Authorization": f"Bearer {key}"}, {"weight_dir": folder(4)}
    assert requests.post(f"{simulated.url}/update_weights", json=body, headers=headers).json()["epoch"] == 3
    old("/update_weights", 403, weight_dir=folder(5))
    assert served(fleet) == (WeightVersion(3, 4), cold_tokens(4, 3))


def test_the_token_cannot_take_the_fleet_from_a_python_run(simulated, start):
    fleet, call = start(with_token=True)
    fleet.begin({name: torch.from_numpy(each) for name, each in toy_tensors(1).items()}, version=1)

    call("/update_weights", 403, weight_dir=str(save_toy(simulated.store / "step_7", 7)))
    call("/pause")
    call("/resume")

    assert served(fleet) == (WeightVersion(1, 1), cold_tokens(1, 3))


def test_a_later_run_takes_the_transfers_over_and_an_old_call_cannot_reach_its_own(
    kubectl, simulated, start, monkeypatch
):
    monkeypatch.setattr("rollout_fleet.gateway.bridge_client._RECHECK_SECONDS", 600)
    monkeypatch.setattr("rollout_fleet.gateway.routing.pool._STATUS_WAIT_SECONDS", 1)
    fleet, old = start(takes_transfers=True)
    for _ in simulated.urls:
        old("/init_weight_transfer_engine", **CHANGES["/init_weight_transfer_engine"])

    new = caller(simulated, new_run_key(kubectl))
    new("/init_weight_transfer_engine", **CHANGES["/init_weight_transfer_engine"])
    new("/start_weight_update")
    new("/update_weights", update_info={"seed": 2})
    old("/update_weights", 409, update_info={"seed": 1})  # this gateway has not yet heard that it is revoked
    old("/finish_weight_update", 403)
    old("/resume", 403)
    new("/finish_weight_update")

    assert served(fleet) == (WeightVersion(2, 1), cold_tokens(2, 3))


def test_the_bridge_takes_a_token_only_for_its_own_fleet(kubectl, simulated, start, installation):
    start(with_token=True)
    kubectl("create", "secret", "generic", "other-token", "--from-literal=token=another")

    def resume(fleet, token):
        url = f"{installation.bridge_url}/fleets/{kubectl.namespace}/{fleet}"
        return requests.post(url, json={"type": "Resume"}, auth=("token", token), timeout=30).status_code

    assert [resume("policy", "another"), resume("other", simulated.token), resume("absent", "")] == [401] * 3
    assert (resume("policy", simulated.token), requests.post(simulated.url + "/pause").status_code) == (
        200,
        401,
    )
