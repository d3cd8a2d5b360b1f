"""Real vLLM behind an agent that keeps no host copy."""

import asyncio
import os
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from rollout_fleet import WeightVersion
from rollout_fleet.agent.sources.peers import OfferRequest, Peer
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.store.paths import folder_at, open_store
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, stepped
from tests.support.rig import TOKEN, Rig
from tests.support.servers import s3

ROLLED_BACK = WeightVersion(2, 20)


@pytest.fixture
async def rig_on_s3(tmp_path, tmp_path_factory):
    with s3.running_s3(tmp_path_factory.mktemp("s3")) as url, mock.patch.dict(os.environ, s3.variables(url)):
        async with Rig(tmp_path, patience=240, store_uri=s3.STORE) as rig:
            yield rig


async def flip_a_bit(replica, model, folder):
    """Has vLLM reload the served weights but for one bit, without a word to the plugin or the agent."""
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["model.layers.1.mlp.down_proj.weight"].view(torch.int32)[-1, -1] ^= 1
    save_file(state, folder / "model.safetensors")
    call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    await (await replica.engine()).api.call("POST", "/collective_rpc", body=call)


async def hashes_read_by_a_peer(replica, update):
    peer = Peer(replica.server.url, TOKEN)
    offer = await peer.wait_for_offer(OfferRequest(update.id, update.version, (), takes_live=True), print)
    with peer.open(offer, {}) as checkpoint:
        return await asyncio.to_thread(checkpoint.start.hash, additive=True)


async def test_two_ranks_follow_25_deltas_roll_back_and_recover_from_a_flipped_bit(
    rig, two_ranks, monkeypatch, tmp_path_factory
):
    replica = await rig.add_replica(two_ranks.url, ranks=2, host_copy=False)
    fleet, model = await rig.add_gateway(), build_model(1, "qwen2")
    models, updates = {WeightVersion(1, 0): model}, {}
    assert (await rig.publish(replica, model, 0)).method == "Reload"
    running = await start_generating(fleet, replica)
    for number in range(1, 26):
        models[WeightVersion(1, number)] = model = stepped(model)
        updates[number] = await rig.write(model, number)
        status = await replica.swap(updates[number])
        assert (status.serving.version, status.last_swap.method) == (number, "InPlace"), status.failures
    await fleet.abort()
    (throughout,) = await running

    assert len(set(throughout.versions)) > 5 and logprob_error(throughout, models) < TOLERANCE
    assert logprob_error(await sample(fleet), models) < TOLERANCE
    assert [path.stat().st_size for path in replica.stage.glob("copies/*.base")] == [0]
    manifest = open_checkpoint(folder_at(open_store(rig.store_uri), updates[25].uri)).manifest
    assert await hashes_read_by_a_peer(replica, updates[25]) == {
        name: record.hash for name, record in manifest.tensors.items()
    }

    monkeypatch.setattr("rollout_fleet.agent.supervisor.AUDIT_SECONDS", 0.5)
    swap = (await replica.swap(replace(updates[20], id="rollback", version=ROLLED_BACK))).last_swap
    models = {ROLLED_BACK: models[WeightVersion(1, 20)]}
    assert swap.method == "InPlace" and swap.bytes < 6 * status.last_swap.bytes
    assert logprob_error(await sample(fleet), models) < TOLERANCE

    await flip_a_bit(replica, models[ROLLED_BACK], tmp_path_factory.mktemp("flipped"))
    status = await replica.until(lambda status: not status.in_rotation)
    assert "Tensor model.layers.1.mlp.down_proj.weight no longer has its hash" in status.activity
    await replica.until(lambda status: status.serving == ROLLED_BACK)
    assert logprob_error(await sample(fleet), models) < TOLERANCE


async def test_a_new_pod_streams_a_chain_of_deltas_from_a_bucket_or_else_from_a_peers_engine(
    rig_on_s3, vllm, start_vllm, tmp_path_factory
):
    async def assert_joins(engine, peers=()):
        replica = await rig.add_replica(engine.url, host_copy=False, serve=False)
        await replica.direct(target=update, peers=peers)
        await replica.until(lambda status: status.serving == update.version and status.in_rotation)

        assert logprob_error(await sample(await rig.add_gateway()), {update.version: model}) < TOLERANCE
        assert [path.stat().st_size for path in replica.stage.glob("copies/*.base")] == [0]
        assert not list(replica.stage.glob("pieces/*"))

    rig, model = rig_on_s3, build_model(1)
    for number in range(4):
        update = await rig.write(model := stepped(model), number)
    vllm.kill()
    with start_vllm(tmp_path_factory.mktemp("second")) as second_engine:
        await assert_joins(vllm)

        open_store(s3.STORE).clear()
        first = rig.replicas.pop()  # so that the next gateway can sample only from the second
        await assert_joins(second_engine, peers=(first.server.url,))
