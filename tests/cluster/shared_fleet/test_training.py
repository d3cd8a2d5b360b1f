"""What a trainer does with a fleet: it publishes, samples, pauses, sleeps and rolls back."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_fleet import Fleet, Unavailable, WeightVersion
from tests.cluster.tiny_fleet import PROMPT, assert_serves, generate
from tests.support.kubectl import sync_manifest
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, save_model
from tests.support.waiting import eventually


@pytest.fixture
def in_background(fleet):
    """Returns a function that starts long requests on both replicas."""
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
    assert_serves(fleet, old, 1)

    running = in_background(1500)
    status = run.publish(build_model(2), version=1, max_paused=1).wait()

    assert (status.phase, status.updated_replicas) == ("Complete", 2)
    assert_serves(fleet, new, 2)
    for trajectory in running.result():
        assert set(trajectory.versions) == {None, old, new}
        assert logprob_error(trajectory, {old: 1, new: 2}) < TOLERANCE
    assert f"serving {new}" in kubectl.run("rollout-fleet", "status", "tiny").stdout
    rolled_back = fleet.rollback(0)
    assert_serves(fleet, rolled_back, 1)


def test_pausing_aborts_and_refuses_and_resuming_serves(fleet, in_background):
    running = in_background(3900)
    fleet.pause()

    assert {trajectory.finish_reason for trajectory in running.result(5)} == {"abort"}
    with pytest.raises(Unavailable, match="paused"):
        generate(fleet)
    fleet.resume()
    assert {trajectory.finish_reason for trajectory in generate(fleet)} == {"length"}


def test_a_repeated_prompt_has_no_cached_tokens_after_a_reset(fleet):
    def cached_tokens():
        return generate(fleet, samples=1)[0].metadata["cached_tokens"]

    generate(fleet)
    eventually(lambda: cached_tokens() == 96)
    fleet.reset_prefix_cache()

    assert cached_tokens() == 0


def test_where_the_services_name_is_unknown_the_client_forwards_the_port(fleet, monkeypatch):
    version = WeightVersion(fleet.begin(build_model(1)).epoch, 0)
    monkeypatch.setattr("rollout_fleet.api.names.endpoint", lambda *_: "http://tiny.not-a-namespace.svc:8000")
    with Fleet.connect("tiny") as laptop:
        (group,) = laptop.generate(PROMPT * 30, group_size=4, max_tokens=200, ignore_eos=True)
        laptop.reset_prefix_cache()

        assert laptop.url.startswith("http://127.0.0.1:")
    assert [(len(each.token_ids), each.versions[-1]) for each in group] == [(3200, version)] * 4


def test_damaged_weights_fail_and_a_plain_folder_lands(fleet, kubectl, volume):
    epoch = fleet.begin(build_model(1)).epoch
    failing, landing = f"tiny-{epoch}-100", f"tiny-{epoch}-101"
    folder = save_model(volume / "by hand", 3)
    weights_file = folder / "model.safetensors"
    whole = weights_file.read_bytes()

    weights_file.write_bytes(whole[:-100])
    kubectl.apply(sync_manifest(100, f"file://{folder}", "tiny", epoch=epoch, timeoutSeconds=6))
    kubectl("wait", "--for=condition=Failed", f"ws/{failing}")
    assert "model.safetensors is cut short" in kubectl.condition("ws", failing, "Failed")["message"]
    assert "longestPauseSeconds" not in kubectl.get("ws", failing)["status"]
    assert_serves(fleet, WeightVersion(epoch, 0), 1)

    weights_file.write_bytes(whole)
    kubectl.apply(sync_manifest(101, f"file://{folder}", "tiny", epoch=epoch))
    kubectl("wait", "--for=condition=Complete", f"ws/{landing}")
    assert_serves(fleet, WeightVersion(epoch, 101), 3)
    kubectl("delete", "ws", failing, landing)


def test_after_a_sleep_that_drops_the_weights_the_newest_version_serves(fleet):
    run = fleet.begin(build_model(7))
    fleet.sleep(level=2)
    publication = run.publish(build_model(8), version=1)
    fleet.wake()

    assert publication.wait().updated_replicas == 2
    assert_serves(fleet, publication.version, 8)
