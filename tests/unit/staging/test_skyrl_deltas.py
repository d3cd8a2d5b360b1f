"""SkyRL's deltas, as a sync's source."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import zstandard
from msgspec.structs import replace
from safetensors.numpy import save_file

from rollout_fleet.protocol.served_model import ServedModel, sampling
from tests.support.generating import sample
from tests.support.models.skyrl_deltas import save_delta
from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import LAYOUT, save_toy, toy_tensors

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def delta(rig):
    save_toy(rig.store / "base", 0)

    def save(version, old, new):
        folder = save_delta(rig.store, version, toy_tensors(old), toy_tensors(new))
        return rig.update(10 * new + version, uri=f"file://{folder}")

    return save


async def test_a_replica_reads_only_the_last_delta_and_a_new_one_the_whole_chain(rig, replica, fleet, delta):
    for version in (1, 2, 3):
        update = delta(version, version - 1, version)
        late = await rig.add_replica() if version == 3 else None
        if late:
            assert (await late.swap(update)).serving == update.version
            shutil.rmtree(rig.store / "base")
        assert (await replica.swap(update)).serving == update.version

    assert [(await sample(fleet)).sampled_ids for _ in range(4)] == [cold_tokens(3, 8)] * 4


async def test_a_trainer_that_starts_again_in_the_same_folders_is_not_mixed_up_with_the_last(
    replica, fleet, delta
):
    await replica.swap(delta(1, 0, 1))
    delta(1, 0, 5)
    await replica.swap(delta(2, 5, 6))

    assert (await sample(fleet)).sampled_ids == cold_tokens(6, 8)


async def test_deltas_from_another_base_are_refused(replica, delta):
    update = delta(1, 7, 1)

    assert "fails its checksum" in (await replica.offer(update)).failures[update.id].message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
async def test_a_base_that_is_not_the_fleets_model_is_refused_though_each_checksum_holds(rig, dtype):
    def save_base(tensors):
        (rig.store / "base").mkdir(exist_ok=True)
        safetensors.torch.save_file(tensors, rig.store / "base/model.safetensors")

    def as_bytes(tensors):
        return {name: tensor.view(torch.uint8).numpy() for name, tensor in tensors.items()}

    model, samples = {name: torch.from_numpy(each).to(dtype) for name, each in toy_tensors(0).items()}, {}
    list(sampling(model.items(), samples))
    served = ServedModel("the/model", "{}", weight_samples=samples)
    replica = await rig.add_replica(layout=replace(LAYOUT, model=served))
    trained = model | {"model.norm.weight": model["model.norm.weight"] + 1}
    uri = f"file://{save_delta(rig.store, 1, as_bytes(model), as_bytes(trained))}"

    save_base(model | {"model.layers.0.mlp.weight": model["model.layers.0.mlp.weight"] * 1.01})
    (failure,) = (await replica.offer(rig.update(1, uri=uri))).failures.values()
    assert "not the fleet's model, the/model: their model.layers.0.mlp.weight differ" in failure.message

    save_base(model)
    update = rig.update(2, uri=uri)
    assert update.id in (await replica.offer(update)).staged


@pytest.mark.parametrize(
    ("payload", "fault"),
    [(zstandard.compress(bytes(2**24)), "another size"), (b"junk", "damaged")],
    ids=["bomb", "junk"],
)
async def test_a_payload_that_unpacks_to_anything_else_is_refused(rig, replica, delta, payload, fault):
    update, payloads = delta(1, 0, 1), dict.fromkeys(toy_tensors(0), np.frombuffer(payload, np.uint8))
    save_file(payloads, rig.store / "delta-00000001/payload.safetensors")

    assert fault in (await replica.offer(update)).failures[update.id].message
