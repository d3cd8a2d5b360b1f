"""A trainer samples from what it published, and hears of every version that is not served."""

import itertools
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_fleet import Fenced, Fleet, FleetError, SyncFailed, Unavailable, WeightVersion
from tests.control_plane.client.steps import diverged, weights
from tests.control_plane.steps import assert_serves, hold_loads, release_loads
from tests.support.kubectl import fleet_manifest
from tests.support.processes import ROOT
from tests.support.waiting import eventually


def test_generate_samples_from_the_version_that_was_just_published_or_raises_its_failure(simulated):
    fleet = simulated.start()
    run = fleet.begin(weights(1))
    for version in (1, 2):
        run.publish(weights(version + 1), version=version)
        assert_serves(fleet, WeightVersion(1, version), version + 1)

    run.publish(diverged(), version=3)
    with pytest.raises(SyncFailed, match="1:3 was not served"):
        fleet.generate([1], max_tokens=1)
    assert_serves(fleet, WeightVersion(1, 2), 3)


def test_a_failure_is_raised_once_by_whichever_call_comes_next(simulated, caplog):
    fleet = simulated.start()
    run = fleet.begin(weights(1))
    calls = (
        lambda: run.publish(weights(2), version=100),
        lambda: fleet.generate([1], max_tokens=1),
        lambda: run.rollouts([[1]]),
        lambda: fleet.begin(weights(2)),
        fleet.pause,
    )
    for version, call in enumerate(calls, start=1):
        run.publish(diverged(), version=version)
        eventually(lambda: f"Publishing version 1:{version} failed" in caplog.text)  # noqa: B023
        with pytest.raises(SyncFailed, match=f"1:{version} was not served"):
            call()
    assert_serves(fleet, WeightVersion(1, 0), 1)

    run.publish(diverged(), version=9)
    with pytest.raises(SyncFailed, match="1:9 was not served"):
        fleet.close()


def test_a_bad_argument_does_not_hide_the_failure_of_the_version_before(simulated, caplog):
    fleet = simulated.start(1)
    run = fleet.begin(weights(1))
    run.publish(diverged(), version=1)
    eventually(lambda: "Publishing version 1:1 failed" in caplog.text)

    with pytest.raises(ValueError, match="version is -1"):
        run.publish(weights(2), version=-1)
    with pytest.raises(SyncFailed, match="1:1 was not served"):
        fleet.close()


def test_a_sleeping_fleet_holds_up_neither_generate_nor_close_and_gets_the_last_upload(simulated):
    fleet, other = simulated.start(1, weightStore=None), simulated.connect()
    run = fleet.begin(weights(1))
    fleet.sleep()
    for version in (1, 2):
        run.publish(weights(version + 1), version=version)
    with pytest.raises(Unavailable, match="asleep"):
        fleet.generate([1], max_tokens=1, timeout=30)

    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(fleet.close).result(30)
        finally:
            other.wake()
    eventually(lambda: other.status().current == WeightVersion(1, 2))
    assert_serves(other, WeightVersion(1, 2), 3)


def test_other_threads_go_on_sampling_while_a_begin_is_refused(kubectl, simulated):
    fleet = simulated.start()
    fleet.begin(weights(1))
    hold_loads(simulated)
    with ThreadPoolExecutor() as pool:
        beginning = pool.submit(fleet.begin, weights(2))
        eventually(
            lambda: (kubectl.get("ws", "policy-2-0") or {}).get("status", {}).get("phase") == "Proving"
        )
        sampling = pool.submit(fleet.generate, [1], max_tokens=1, timeout=20)
        simulated.on_engines(lambda engine: setattr(engine, "load_fault", "mismatch"))
        release_loads(simulated)

        assert isinstance(beginning.exception(60), SyncFailed)
        assert sampling.result()[0].trajectories[0].versions[-1] == WeightVersion(1, 0)


def test_an_exit_without_close_fails_if_the_last_version_is_refused(kubectl, simulated, tmp_path):
    simulated.start()
    script = f"""
import atexit, sys; sys.path.append({str(ROOT)!r})
from pathlib import Path
import numpy
from rollout_fleet import Fleet, SyncFailed
from tests.support.models.toy_weights import save_toy, toy_tensors
atexit.register(print, "the program's own hook ran")
folder = Path({str(tmp_path)!r})
good = save_toy(folder / "good")
nans = {{"model.norm.weight": numpy.full(4, numpy.nan, "f4")}}
bad = save_toy(folder / "bad", tensors=toy_tensors(1) | nans)
log = (folder / "log").open("w")
log.write("unflushed")
fleet = Fleet.connect("policy", namespace={kubectl.namespace!r}, url={simulated.url!r})
"""
    refused_last = kubectl.run(
        sys.executable, "-c", script + "fleet.begin(good).publish(bad, 1)", check=False
    )
    assert (refused_last.returncode, refused_last.stdout) == (1, "the program's own hook ran\n")
    assert "SyncFailed: Version 1:1 was not served" in refused_last.stderr
    assert (tmp_path / "log").read_text() == "unflushed"

    refused_begin = script + "try: fleet.begin(bad)\nexcept SyncFailed: print('refused')"
    result = kubectl.run(sys.executable, "-c", refused_begin)
    assert (result.stdout.splitlines()[0], result.stderr) == ("refused", "")


@pytest.mark.parametrize("last_line", ["run.publish(good, 3)", "pass"], ids=["in_publish", "at_exit"])
def test_one_ctrl_c_ends_a_program_whose_versions_do_not_land(kubectl, simulated, tmp_path, last_line):
    simulated.start(1, weightStore=None)
    script = f"""
import signal, sys, threading; sys.path.append({str(ROOT)!r})
from pathlib import Path
from rollout_fleet import Fleet
from tests.support.models.toy_weights import save_toy
signal.signal(signal.SIGINT, signal.default_int_handler)
good = save_toy(Path({str(tmp_path)!r}) / "good")
run = Fleet.connect("policy", namespace={kubectl.namespace!r}, url={simulated.url!r}).begin(good)
print(flush=True)
input()
run.publish(save_toy(good.with_name("next"), 2), 1)
run.publish(good, 2)
threading.Timer(2, print, kwargs={{"flush": True}}).start()
{last_line}
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=kubectl.environment, **pipes) as trainer:
        try:
            trainer.stdout.readline()
            hold_loads(simulated)
            trainer.stdin.write(b"\n")
            trainer.stdin.flush()
            trainer.stdout.readline()
            assert trainer.poll() is None
            trainer.send_signal(signal.SIGINT)
            assert trainer.wait(20) != 0
        finally:
            trainer.kill()


def test_an_older_version_that_is_published_again_is_refused(simulated):
    fleet = simulated.start()
    run = fleet.begin(weights(1))
    for version in (1, 2):
        run.publish(weights(version + 1), version=version).wait()

    with pytest.raises(SyncFailed, match="already at version 1:2"):
        run.publish(weights(2), version=1).wait()
    assert_serves(fleet, WeightVersion(1, 2), 3)
    run.publish(weights(4), version=3)
    assert_serves(fleet, WeightVersion(1, 3), 4)


def test_a_version_whose_sync_is_deleted_is_seen_through(kubectl, simulated):
    fleet = simulated.start()
    run = fleet.begin(weights(1))
    hold_loads(simulated)
    publication = run.publish(weights(2), version=1)
    eventually(lambda: (kubectl.get("ws", "policy-1-1") or {}).get("status", {}).get("phase") == "Proving")
    kubectl("delete", "ws", "policy-1-1")
    release_loads(simulated)

    assert publication.wait(60).phase == "Complete"
    assert_serves(fleet, WeightVersion(1, 1), 2)


def test_another_run_fences_generate_until_this_connection_begins_again(simulated):
    fleet = simulated.start()
    fleet.begin(weights(1))
    simulated.connect().begin(weights(2))

    with pytest.raises(Fenced, match="moved on to epoch 2"):
        fleet.generate([1], max_tokens=1)
    assert_serves(fleet, WeightVersion(fleet.begin(weights(3)).epoch, 0), 3)


def test_a_fleet_that_is_deleted_and_made_again_fences_its_stream_and_its_run(kubectl, simulated):
    fleet = simulated.start(1)
    run = fleet.begin(weights(1))
    stream = run.rollouts(itertools.repeat([1]), max_tokens=2, max_staleness=None)
    next(stream)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: all(stream))
        try:
            kubectl("delete", "rr", "policy")
            kubectl.apply(fleet_manifest(replicas=0))
            assert isinstance(reading.exception(30), Fenced)
        finally:
            stream.close()

    for call in (lambda: run.publish(weights(2), version=1), lambda: fleet.generate([1], max_tokens=1)):
        with pytest.raises(Fenced, match="deleted"):
            call()


def test_ensure_names_every_field_that_would_change_the_results(kubectl, simulated):
    store = {"uri": f"file://{simulated.store}", "claimName": "weights"}
    simulated.start(1, engine={"dtype": "float16"})

    def ensure(**spec):
        return Fleet.ensure(fleet_manifest(**spec), namespace=kubectl.namespace, url=simulated.url)

    with pytest.raises(FleetError) as raised:
        ensure(engine={"revision": "v2", "logprobsMode": "raw_logprobs"}, weightStore={"uri": "s3://other"})
    for field in ("revision is unset, not v2", "dtype is float16, not auto", "logprobsMode", "s3://other"):
        assert field in str(raised.value)
    with ensure(engine={"dtype": "float16"}, weightStore=store, replicas=5) as shared:
        assert shared.status().replicas == 1
