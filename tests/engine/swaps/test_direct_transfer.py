"""A trainer that broadcasts its weights into real vLLM."""

import asyncio

import pytest
import torch

from rollout_fleet import SyncFailed, WeightVersion
from tests.engine.broadcaster import Broadcaster
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error


def parameters(seed):
    return dict(build_model(seed).named_parameters())


@pytest.fixture
async def trainer(fleet):
    run = await fleet.begin(build_model(1))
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
    if change is None:
        del tensors["model.norm.weight"]
    with pytest.raises(SyncFailed, match=fault):
        await asyncio.to_thread(trainer.send, tensors)

    assert logprob_error(await sample(fleet), {WeightVersion(1, 0): 1}) < TOLERANCE


async def test_a_trainer_that_dies_mid_broadcast_leaves_the_last_version_serving(fleet, trainer):
    with pytest.raises(SyncFailed, match="direct transfer failed"):
        await asyncio.to_thread(trainer.send, parameters(2), dies_after=12)

    assert logprob_error(await sample(fleet), {WeightVersion(1, 0): 1}) < TOLERANCE
