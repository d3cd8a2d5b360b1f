"""A live trainer fills a fleet that has no store again, when all its pods are lost."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rollout_fleet import SyncFailed, WeightVersion
from rollout_fleet.weights.format import blocks
from tests.control_plane import sharded_trainer
from tests.control_plane.client.steps import all_hold, diverged, weights
from tests.control_plane.steps import assert_serves, hold_loads
from tests.support.processes import ROOT
from tests.support.waiting import eventually


def lose_all_pods(simulated):
    """Returns once their successors have started, with the base model."""
    lost = set(map(id, simulated.engines.values()))
    simulated.kubectl("delete", "pod", *simulated.engines, "--force")
    eventually(lambda: simulated.run_pods() or lost.isdisjoint(map(id, simulated.engines.values())))


def test_a_trainer_that_is_blocked_in_generate_sends_the_served_version_again(simulated):
    fleet = simulated.start(weightStore=None)
    run = fleet.begin(weights(1))
    run.publish(weights(2), version=1).wait()
    with pytest.raises(SyncFailed):
        run.publish(diverged(), version=2).wait()

    lose_all_pods(simulated)
    assert_serves(fleet, WeightVersion(1, 1), 2)
    simulated.settle()
    assert all_hold(simulated, weights(2))
    run.publish(weights(3), version=3)
    assert_serves(fleet, WeightVersion(1, 3), 3)


def test_a_version_that_is_lost_on_its_way_is_sent_again(kubectl, simulated):
    fleet = simulated.start(1, weightStore=None)
    run = fleet.begin(weights(1))
    hold_loads(simulated)
    publication = run.publish(weights(2), version=1)
    eventually(lambda: (kubectl.get("ws", "policy-1-1") or {}).get("status", {}).get("phase") == "Proving")

    lose_all_pods(simulated)
    assert publication.wait(60).phase == "Complete"
    assert_serves(fleet, WeightVersion(1, 1), 2)


IDLE_RANK = """
import sys, time, pathlib, torch.distributed as dist
from rollout_fleet import Fleet
from rollout_fleet.weights.format import blocks
from tests.control_plane.sharded_trainer import SMALL_BLOCK, build_model, fully_shard
rank, folder, namespace, url = int(sys.argv[1]), pathlib.Path(sys.argv[2]), *sys.argv[3:]
blocks.BLOCK_BYTES = SMALL_BLOCK
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
with Fleet.connect("policy", namespace=namespace, url=url) as fleet:
    fleet.begin(fully_shard(build_model()))
    (folder / "begun").touch()
    while not (folder / "done").exists():
        time.sleep(0.1)
dist.destroy_process_group()
"""


def test_the_ranks_of_a_collective_run_send_their_shares_again(kubectl, simulated, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", sharded_trainer.SMALL_BLOCK)
    monkeypatch.setattr(blocks, "_plan_ranges", blocks._plan_ranges.__wrapped__)
    simulated.start(1, weightStore=None)

    def run_rank(rank):
        script = (sys.executable, "-c", IDLE_RANK, rank, tmp_path, kubectl.namespace, simulated.url)
        kubectl.run("env", "GLOO_SOCKET_IFNAME=lo", f"PYTHONPATH={ROOT}", *script)

    with ThreadPoolExecutor() as pool:
        ranks = [pool.submit(run_rank, rank) for rank in range(2)]
        try:
            eventually(lambda: (tmp_path / "begun").exists() or any(each.done() for each in ranks), 240)
            lose_all_pods(simulated)
            expected = sharded_trainer.build_model().state_dict()
            del expected["lm_head.weight"]
            eventually(lambda: all_hold(simulated, expected), 60)
        finally:
            (tmp_path / "done").touch()
            for each in ranks:
                each.result()
