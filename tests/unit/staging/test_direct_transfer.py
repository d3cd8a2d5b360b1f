"""Direct transfers that go wrong, and what travels in their calls."""

import asyncio
import json

import pytest
import torch
from msgspec.structs import replace

from rollout_fleet import SyncFailed, WeightVersion
from rollout_fleet.protocol import direct
from rollout_fleet.tensors.ipc_handles import from_json, to_json
from tests.support.generating import sample
from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import save_toy
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def transfer(fleet, tmp_path):
    """Returns a transfer that has started, on a fleet that serves the weights of seed 1."""
    transfer = (await fleet.begin(save_toy(tmp_path / "1", 1))).direct_transfer()
    await asyncio.to_thread(transfer.init_weight_transfer_engine, {})
    await asyncio.to_thread(transfer.start_weight_update)
    return transfer


async def assert_went_back(fleet):
    trajectory = await sample(fleet)
    assert (trajectory.versions[-1], trajectory.sampled_ids) == (WeightVersion(1, 0), cold_tokens(1, 8))


@pytest.mark.parametrize(("updates", "starts"), [(0, 1), (1, 2)])
async def test_a_trainer_that_falls_silent_is_given_up(
    replica, fleet, transfer, monkeypatch, updates, starts
):
    monkeypatch.setattr(direct, "IDLE_SECONDS", 1)  # The stand-in operator polls for as long as this lasts.
    for _ in range(updates):
        await asyncio.to_thread(transfer.update_weights, {"seed": 2})
    if not updates:
        await replica.direct(candidate=None)  # This is what happens when a new trainer fences this one.

    await assert_went_back(fleet)
    assert replica.simulated.starts == starts
    with pytest.raises(SyncFailed):
        await asyncio.to_thread(transfer.finish_weight_update)


async def test_a_trainer_that_leaves_in_a_call_frees_the_engine_at_once(replica, fleet, transfer):
    replica.simulated.may_load.clear()
    call = replace(transfer._open[0], update_info={"seed": 2})
    sending = asyncio.create_task(transfer._post(direct.UPDATE_PATH, call, direct.Progress))
    await soon(lambda: replica.simulated.weights == -1)
    sending.cancel()
    await soon(lambda: replica.simulated.starts == 2)
    replica.simulated.may_load.set()

    await assert_went_back(fleet)


async def test_an_update_that_arrives_twice_is_refused(transfer):
    before = transfer._open
    await asyncio.to_thread(transfer.update_weights, {"seed": 2})
    transfer._open = before

    with pytest.raises(SyncFailed, match="not waiting for call 0"):
        await asyncio.to_thread(transfer.update_weights, {"seed": 2})


@pytest.mark.parametrize("path", [direct.JOIN_PATH, *direct.CALL_PATHS])
async def test_each_call_takes_the_token(rig, fleet, path):
    async with rig.session.post(rig.gateway.url + path, json={}) as response:
        assert response.status == 401


def test_ipc_handles_travel_without_pickle():
    handle = [torch.Tensor, [2, 3], 0, torch.storage.TypedStorage, torch.bfloat16, b"\0\xff", False, None]
    info = {"ipc_handles": [{"GPU-1": handle}], "ipc_handles_pickled": None}

    assert from_json(json.loads(json.dumps(to_json(info)))) == info
    with pytest.raises(ValueError, match="never loaded"):
        from_json({"ipc_handles_pickled": "gAR9Lg=="})
    with pytest.raises(ValueError, match="malformed"):
        from_json({"$torch": "load"})
