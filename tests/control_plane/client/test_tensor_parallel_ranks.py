"""The ranks of a tensor-parallel group get the same batches from their streams."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.support.processes import ROOT

RANK = """
import json, random, sys, torch, torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from rollout_fleet import Fenced, Fleet
from tests.support.models.toy_weights import toy_tensors
rank, folder, namespace, url = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
arrays = toy_tensors(1).items()
model = {name: distribute_tensor(torch.tensor(each), mesh, [Shard(0)]) for name, each in arrays}

def reward(sample):
    if sample.metadata["number"] == 4:
        raise ValueError("no reward for this one")
    return random.random()

with Fleet.connect("policy", namespace=namespace, url=url) as fleet:
    run = fleet.begin(model)
    rows = [{"prompt": [1, number], "number": number} for number in range(5)]
    stream = run.rollouts(rows, group_size=2, max_tokens=3, reward=reward)
    batches, groups, errors = stream.batches(2), [], []
    for _ in range(3):
        try:
            groups += next(batches)
        except ValueError as error:
            errors.append(str(error))
    seen = {"numbers": sorted(each.metadata["number"] for each in groups), "groups": repr(groups)}
    seen |= {"state": stream.state_dict(), "delivered": stream.stats.delivered}
    stream.close()
    fleet.begin(model)
    try:
        run.publish(model, version=1)
    except Fenced as error:
        errors.append(str(error))
    print(json.dumps([seen, errors]))
dist.destroy_process_group()
"""


def test_all_prompts_reach_both_ranks_as_the_same_samples(kubectl, simulated, tmp_path):
    simulated.start(1)

    def run_rank(rank):
        script = (sys.executable, "-c", RANK, rank, tmp_path, kubectl.namespace, simulated.url)
        return json.loads(kubectl.run("env", "GLOO_SOCKET_IFNAME=lo", f"PYTHONPATH={ROOT}", *script).stdout)

    with ThreadPoolExecutor() as pool:
        (first, first_errors), (second, second_errors) = pool.map(run_rank, range(2))

    assert first == second
    assert (first["numbers"], first["delivered"]) == ([0, 1, 2, 3], 4)
    for of_reward, of_fence in (first_errors, second_errors):
        assert "no reward for this one" in of_reward
        assert "moved on to epoch 2" in of_fence
