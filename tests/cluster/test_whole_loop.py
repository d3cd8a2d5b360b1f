"""One fleet of two real vLLM replicas, used as a trainer and its admin would."""

import json
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_fleet import Fleet, Unavailable, WeightVersion
from tests.support.contracts.engine_contract import PROMPT
from tests.support.kubectl import sync_manifest
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, save_model, with_adapter
from tests.support.waiting import eventually


def generate(fleet, group_size=8, tokens=8):
    """As prompts of their own, so that they spread over the replicas."""
    groups = fleet.generate([PROMPT] * group_size, max_tokens=tokens, ignore_eos=True, timeout=300)
    return [trajectory for (trajectory,) in groups]


def assert_serves(group, version, seed):
    for trajectory in group:
        assert set(trajectory.versions) == {None, version}
        assert logprob_error(trajectory, {version: seed}) < TOLERANCE


def pod_address(kubectl, name):
    return kubectl.get("pod", name)["status"]["podIP"]


@pytest.fixture
def complete(fleet, kubectl):
    """Posts a completion as a plain HTTP client would, with the key that the command prints."""
    key = kubectl.run("rollout-fleet", "api-key", "tiny").stdout.strip()

    def post(body, path="/v1/completions"):
        request = urllib.request.Request(fleet.url + path, body, {"Authorization": f"Bearer {key}"})
        return urllib.request.urlopen(request, timeout=120)

    return post


@pytest.fixture
def in_background(fleet):
    """Starts long requests on both replicas."""
    with ThreadPoolExecutor() as pool:

        def start(tokens):
            running = pool.submit(generate, fleet, 4, tokens)
            time.sleep(1)
            assert not running.done()
            return running

        yield start


def test_a_trainers_weights_land_under_running_requests(fleet, kubectl, in_background):
    run = fleet.begin(build_model(1))
    old, new = WeightVersion(run.epoch, 0), WeightVersion(run.epoch, 1)
    assert_serves(generate(fleet), old, 1)

    running = in_background(1500)
    status = run.publish(build_model(2), version=1, max_paused=1).wait()

    assert (status.phase, status.updated_replicas) == ("Complete", 2)
    assert_serves(generate(fleet), new, 2)
    for trajectory in running.result():
        assert set(trajectory.versions) == {None, old, new}
        assert logprob_error(trajectory, {old: 1, new: 2}) < TOLERANCE
    assert f"serving {new}" in kubectl.run("rollout-fleet", "status", "tiny").stdout
    rolled_back = fleet.rollback(0)
    assert_serves(generate(fleet), rolled_back, 1)


def test_pausing_aborts_and_refuses_and_resuming_serves(fleet, in_background):
    running = in_background(3900)
    fleet.pause()

    assert {trajectory.finish_reason for trajectory in running.result(5)} == {"abort"}
    with pytest.raises(Unavailable, match="paused"):
        generate(fleet)
    fleet.resume()
    assert {trajectory.finish_reason for trajectory in generate(fleet)} == {"length"}


def test_a_repeated_prompt_has_no_cached_tokens_after_a_reset(fleet):
    def cached():
        return generate(fleet, group_size=1)[0].metadata["cached_tokens"]

    generate(fleet)
    eventually(lambda: cached() == 96)
    fleet.reset_prefix_cache()

    assert cached() == 0


def test_where_the_services_name_is_unknown_the_client_forwards_the_port(fleet, monkeypatch):
    monkeypatch.setattr("rollout_fleet.api.names.endpoint", lambda *_: "http://tiny.not-a-namespace.svc:8000")
    with Fleet.connect("tiny") as laptop:
        group = laptop.generate(PROMPT * 30, group_size=4, max_tokens=200, ignore_eos=True)[0]
        laptop.reset_prefix_cache()

        assert laptop.url.startswith("http://127.0.0.1:")
    assert [(len(each.token_ids), each.versions[-1]) for each in group] == [
        (3200, fleet.status().current)
    ] * 4


def test_damaged_weights_fail_and_a_plain_folder_lands(fleet, kubectl, volume):
    before = fleet.status().current
    folder, epoch = save_model(volume / "by hand", 3), before.epoch
    whole = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(whole[:-100])
    kubectl.apply(sync_manifest(100, f"file://{folder}", "tiny", epoch=epoch, timeoutSeconds=6))
    kubectl("wait", "--for=condition=Failed", f"ws/tiny-{epoch}-100")

    assert (
        "model.safetensors is cut short" in kubectl.condition("ws", f"tiny-{epoch}-100", "Failed")["message"]
    )
    assert "longestPauseSeconds" not in kubectl.get("ws", f"tiny-{epoch}-100")["status"]
    assert generate(fleet)[0].versions[-1] == before

    (folder / "model.safetensors").write_bytes(whole)
    kubectl.apply(sync_manifest(101, f"file://{folder}", "tiny", epoch=epoch))
    kubectl("wait", "--for=condition=Complete", f"ws/tiny-{epoch}-101")
    assert_serves(generate(fleet), WeightVersion(epoch, 101), 3)
    kubectl("delete", "ws", f"tiny-{epoch}-100", f"tiny-{epoch}-101")


def test_from_outside_a_pod_neither_engine_nor_agent_takes_orders(fleet, kubectl):
    address = pod_address(kubectl, "tiny-0")
    with pytest.raises(OSError, match="refused"):
        urllib.request.urlopen(f"http://{address}:8001/fleet/identity", timeout=5)
    with pytest.raises(OSError, match="401"):
        urllib.request.urlopen(f"http://{address}:8080/drain", data=b"", timeout=5)


def test_a_container_in_the_pod_cannot_drain_the_replica_without_the_hooks_key(fleet, kubectl):
    drain = "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/drain', b'')"

    assert (
        "401" in kubectl("exec", "tiny-0", "-c", "engine", "--", "python3", "-c", drain, check=False).stderr
    )


def test_generating_takes_the_api_key_and_that_key_changes_nothing(fleet, complete):
    body = json.dumps({"prompt": PROMPT, "max_tokens": 1}).encode()

    with pytest.raises(OSError, match="401"):
        urllib.request.urlopen(f"{fleet.url}/v1/completions", body, timeout=5)
    assert complete(body).status == urllib.request.urlopen(f"{fleet.url}/health", timeout=5).status == 200
    with pytest.raises(OSError, match=r"40[13]"):
        complete(b"{}", "/reset_prefix_cache")


def test_a_deleted_pod_finishes_its_streams_and_its_successor_catches_up(fleet, kubectl, complete):
    version = WeightVersion(fleet.begin(build_model(4), version=4).epoch, 4)
    body = json.dumps({"prompt": PROMPT, "max_tokens": 1000, "ignore_eos": True, "stream": True}).encode()
    streams = [complete(body) for _ in range(6)]
    kubectl("delete", "pod", "tiny-0", "--wait=false")

    assert all(b'"finish_reason":"length"' in stream.read() for stream in streams)
    eventually(lambda: fleet.status().ready_replicas == 1)
    eventually(lambda: fleet.status().ready_replicas == 2, 300)
    assert_serves(generate(fleet), version, 4)


def test_with_the_operator_down_engines_restart_on_their_version_with_their_own_seeds(fleet, kubectl):
    def restarts():
        return [
            kubectl.get("pod", f"tiny-{n}")["status"]["containerStatuses"][0]["restartCount"] for n in (0, 1)
        ]

    version = WeightVersion(fleet.begin(build_model(5), version=5).epoch, 5)
    operator = ("kubectl", "--namespace=rollout-fleet", "scale", "deployment/rollout-fleet-operator")
    kubectl.run(*operator, "--replicas=0")
    try:
        assert_serves(generate(fleet), version, 5)
        for pod in ("tiny-0", "tiny-1"):
            kubectl("exec", pod, "-c", "engine", "--", "sh", "-c", "kill 1")
        eventually(lambda: restarts() == [1, 1], 120)
        kubectl("wait", "--for=condition=Ready", "pod/tiny-0", "pod/tiny-1", "--timeout=300s")
        first, second = group = generate(fleet, group_size=2, tokens=100)
        assert_serves(group, version, 5)
        assert first.sampled_ids[:10] != second.sampled_ids[:10]
    finally:
        kubectl.run(*operator, "--replicas=2")
    eventually(lambda: fleet.status().ready_replicas == 2 and fleet.begin(build_model(6)), 120)


def test_after_a_sleep_that_drops_the_weights_the_newest_version_serves(fleet):
    run = fleet.begin(build_model(7))
    fleet.sleep(level=2)
    publication = run.publish(build_model(8), version=1)
    fleet.wake()

    assert publication.wait().updated_replicas == 2
    assert_serves(generate(fleet), publication.version, 8)


def test_a_rolling_update_and_a_scale_down_lose_no_request_and_then_an_adapter_lands(
    fleet, kubectl, complete
):
    def keep_asking():
        """Plain HTTP, which tries nothing again."""
        body, endings = json.dumps({"prompt": PROMPT, "max_tokens": 200, "ignore_eos": True}).encode(), []
        while not done.wait(0.5):
            reply = json.load(complete(body))
            endings.append((reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]))
        return endings

    def is_updated():
        status = fleet.status()
        assert status.ready_replicas
        return status.updated_replicas == status.ready_replicas == 2 and uids().isdisjoint(before)

    def uids():
        return {pod["metadata"]["uid"] for pod in kubectl.list("pods", fleet.status().selector)}

    before, done = uids(), threading.Event()
    with ThreadPoolExecutor() as pool:
        load = [pool.submit(keep_asking) for _ in range(3)]
        try:
            kubectl.patch("rr", "tiny", {"spec": {"engine": {"lora": {"maxRank": 8}}}})
            eventually(is_updated, 500, 1)
            fleet.scale(1)
            eventually(lambda: len(uids()) == 1, interval=1)
        finally:
            done.set()
    assert {ending for client in load for ending in client.result()} == {("length", 200)}

    first, second = (with_adapter(build_model(0), seed) for seed in (1, 2))
    publication = fleet.begin(first, adapter=True).publish(second, version=1, adapter=True)
    assert publication.wait().apply_method == "Adapter"
    assert_serves(generate(fleet), publication.version, second)
