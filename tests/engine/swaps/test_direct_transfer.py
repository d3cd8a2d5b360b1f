"""A trainer that broadcasts its weights into real vLLM."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from rollout_fleet import SyncFailed, WeightVersion
from tests.engine.gloo_backend import join_group
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error
from tests.support.processes import free_port


class Broadcaster:
    """Makes the calls that vLLM's trainer-side NCCL engine makes."""

    def __init__(self, transfer):
        self._transfer = transfer
        port, size = free_port(), transfer.get_world_size() + 1
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1, "world_size": size}
        with ThreadPoolExecutor() as pool:
            joined = pool.submit(transfer.init_weight_transfer_engine, info)
            self._group = join_group(port, 0, size)
            joined.result()

    def send(self, tensors, dies_after=None):
        info = {
            "names": list(tensors),
            "dtype_names": ["float32"] * len(tensors),
            "shapes": [each.shape for each in tensors.values()],
        }
        self._transfer.start_weight_update()
        with ThreadPoolExecutor() as pool:
            received = pool.submit(self._transfer.update_weights, info)
            for tensor in list(tensors.values())[:dies_after]:
                self._group.broadcast(tensor.detach(), 0).wait()
            if dies_after:
                self._group = None
            received.result()
        return self._transfer.finish_weight_update()


def parameters(seed):
    return dict(build_model(seed).named_parameters())


@pytest.fixture
async def trainer(rig, fleet):
    run = await rig.begin(fleet, build_model(1))
    return await asyncio.to_thread(Broadcaster, run.direct_transfer())


async def test_a_broadcast_lands_under_running_requests(replica, fleet, trainer):
    running = await start_generating(fleet, replica, max_tokens=1500)
    for seed in (2, 3):
        await asyncio.to_thread(trainer.send, parameters(seed))
    last, seeds = await sample(fleet), {WeightVersion(1, number): number + 1 for number in range(3)}
    await fleet.abort()
    (throughout,) = await running

    assert (await replica.agent_status()).last_swap.method == "Transfer"
    assert (last.versions[-1], set(throughout.versions)) == (WeightVersion(1, 2), {None, *seeds})
    assert max(logprob_error(last, seeds), logprob_error(throughout, seeds)) < TOLERANCE


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (None, "sent no tensor model.norm.weight"),
        (torch.full((128,), torch.nan), "model.norm.weight holds a NaN"),
    ],
)
async def test_a_faulty_broadcast_is_never_served(fleet, trainer, change, fault):
    tensors = parameters(2) | {"model.norm.weight": change}
    with pytest.raises(SyncFailed, match=fault):
        await asyncio.to_thread(
            trainer.send, {name: each for name, each in tensors.items() if each is not None}
        )

    assert logprob_error(await sample(fleet), {WeightVersion(1, 0): 1}) < TOLERANCE


async def test_a_trainer_that_dies_mid_broadcast_leaves_the_last_version_serving(fleet, trainer):
    with pytest.raises(SyncFailed, match="direct transfer failed"):
        await asyncio.to_thread(trainer.send, parameters(2), dies_after=12)

    assert logprob_error(await sample(fleet), {WeightVersion(1, 0): 1}) < TOLERANCE
