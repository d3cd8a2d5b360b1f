"""Finite weights whose logits are NaN, on real vLLM."""

import copy

import pytest
import torch

from rollout_fleet import WeightVersion
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error

FIRST = WeightVersion(1, 1)


def diverged(model):
    """Its first layer overflows, so every key and value that it computes is a NaN too."""
    model = copy.deepcopy(model)
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight.fill_(3e38)
    return model


@pytest.mark.parametrize("policy", [None, "Recompute", "Keep", "Drain", "Abort"])
async def test_a_diverged_step_is_refused_and_leaves_no_trace(rig, replica, fleet, policy):
    """With no policy, the engine is idle. Under Keep, it has no free slot."""
    engine = await replica.engine()
    await rig.publish(replica, build_model(1), 1)
    update = await rig.write(diverged(build_model(1)), 2, policy or "Recompute")
    await replica.offer(update)
    size = 32 if policy == "Keep" else 2
    running = policy and await start_generating(fleet, replica, group_size=size, max_tokens=60)
    agent_status = await replica.swap(update)

    assert (agent_status.failures[update.id].reason, agent_status.serving) == ("Diverged", FIRST)
    for trajectory in (*(await running if running else ()), await sample(fleet, [5, 6, 7])):
        assert set(trajectory.versions) == {None, FIRST}
        assert logprob_error(trajectory, {FIRST: 1}) < TOLERANCE
    await engine.api.check_health()
