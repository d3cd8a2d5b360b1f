"""A trainer in a replica's pod."""

import asyncio
from functools import partial

from rollout_fleet import WeightVersion
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publish.publisher import Publisher
from rollout_fleet.client.publish.targets import GatewayTarget
from rollout_fleet.client.trainer.weights_source import Source
from rollout_fleet.weights.store.process_group import ProcessGroup
from tests.support.contracts.engine_contract import sample
from tests.support.models.toy_weights import save_toy
from tests.support.simulated_engine import cold_tokens


async def test_its_weights_reach_the_agent_through_the_folder_that_they_share(
    rig, replica, fleet, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROLLOUT_FLEET_POD_IP", "127.0.0.1")
    monkeypatch.setenv("ROLLOUT_FLEET_UPLOADS", str(replica.stage / "uploads"))
    monkeypatch.setattr("rollout_fleet.client.publish.targets.UPLOAD_PIECE_PATH", "/no/such/route")
    publisher = Publisher(
        GatewayTarget(fleet._gateway, partial(wait_on, asyncio.get_running_loop())), ProcessGroup()
    )
    contents = publisher.copy(Source(save_toy(tmp_path / "3", 3)))
    source = await asyncio.to_thread(publisher.write, WeightVersion(1, 3), contents)
    await replica.swap(rig.update(3, uri=source.uri, digest=source.digest))

    assert (await sample(fleet)).sampled_ids == cold_tokens(3, 8)
