"""A trainer in a replica's pod."""

import asyncio
from functools import partial

from rollout_fleet import WeightVersion
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.outlets import GatewayOutlet
from rollout_fleet.client.publisher import Publisher
from rollout_fleet.client.weights_source import Source
from rollout_fleet.weights.team import Team
from tests.support.engine_contract import sample
from tests.support.simulated_engine import cold_tokens
from tests.support.toy_weights import save_toy


async def test_its_weights_reach_the_agent_through_the_folder_that_they_share(
    rig, replica, fleet, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROLLOUT_FLEET_POD_IP", "127.0.0.1")
    monkeypatch.setenv("ROLLOUT_FLEET_UPLOADS", str(replica.stage / "uploads"))
    monkeypatch.setattr("rollout_fleet.client.outlets.UPLOAD_PIECE_PATH", "/no/such/route")
    publisher = Publisher(GatewayOutlet(fleet._gateway, partial(wait_on, asyncio.get_running_loop())), Team())
    contents = publisher.copy(Source(save_toy(tmp_path / "3", 3)))
    source = await asyncio.to_thread(publisher.write, WeightVersion(1, 3), contents)
    await replica.swap(rig.release(3, uri=source.uri, digest=source.digest))

    assert (await sample(fleet)).sampled_ids == cold_tokens(3, 8)
