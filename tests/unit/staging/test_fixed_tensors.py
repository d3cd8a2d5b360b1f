"""Fixed tensors, which the engine uses but no swap writes, and tensors that it never uses."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from rollout_fleet.plugin.worker.proof.load_map import LoadMap
from rollout_fleet.plugin.worker.staged import checksum_tensor
from rollout_fleet.plugin.worker.strategies.received_tensors import ReceivedTensors
from rollout_fleet.protocol.engine import Layout
from tests.support.models.toy_weights import LAYOUT, toy_tensors

SCALE, IDLE = "model.layers.0.self_attn.k_scale", "mtp.weight"


def weights(seed, others):
    tensors = toy_tensors(seed) | {name: np.float32([value]) for name, value in others.items()}
    return {name: torch.from_numpy(array) for name, array in tensors.items()}


@pytest.fixture
async def replica(rig):
    fixed = {SCALE: frozenset({checksum_tensor(torch.tensor([0.5]))})}
    return await rig.add_replica(
        layout=replace(LAYOUT, shapes=LAYOUT.shapes | {SCALE: (1,), IDLE: (1,)}, fixed=fixed)
    )


@pytest.mark.virtual_time
async def test_only_a_change_to_a_used_one_is_refused_in_full_and_as_a_delta(rig, replica):
    await rig.publish(replica, weights(1, {}), 1)
    await rig.publish(replica, weights(2, {SCALE: 0.5, IDLE: 1}), 2)
    await rig.publish(replica, weights(2, {SCALE: 0.5, IDLE: 2}), 3)
    loads = replica.simulated.loads
    for number, others in ((4, {SCALE: 0.25, IDLE: 2}), (5, {SCALE: 0.25})):
        update = await rig.write(weights(2, others), number)
        failure = (await replica.swap(update)).failures[update.id]

        assert (failure.reason, replica.simulated.loads) == ("BadWeights", loads)
        assert f"Tensor {SCALE} differs from spec.model's" in failure.message


def test_a_tensor_that_another_stage_writes_is_not_fixed():
    last = Layout({}, frozenset(), fixed=dict.fromkeys([SCALE, "model.embed_tokens.weight"], frozenset()))

    assert Layout.of_all([LAYOUT, last]).fixed.keys() == {SCALE}


@pytest.mark.parametrize(
    ("holders", "is_kept"), [({"bias"}, True), (set(), False), ({"bias", "deleted_after_loading"}, False)]
)
def test_a_transfer_may_omit_only_a_buffer_that_can_be_put_back(holders, is_kept):
    model = torch.nn.Linear(2, 2)
    model.load_weights, before = list, model.bias.detach().clone()
    received = ReceivedTensors(model, {}, {"correction": holders})
    model.bias.data.fill_(torch.nan)  # as vLLM leaves the rest of a layer that it rebuilds
    known = LoadMap({"correction": (2,)}, frozenset(), frozenset({"correction"}), {}, frozenset())

    assert received.close(known) == (None if is_kept else "the trainer sent no tensor correction")
    assert torch.equal(model.bias, before) == is_kept
