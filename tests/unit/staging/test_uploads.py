"""A fleet with no store takes its versions through the gateway. Its engines are simulated."""

import asyncio
import shutil
from functools import partial

import pytest

from rollout_fleet import FleetError, WeightVersion
from rollout_fleet.agent.sources.uploads import Uploads
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publish.publisher import Publisher
from rollout_fleet.client.publish.targets import GatewayTarget
from rollout_fleet.client.trainer.weights_source import Source
from rollout_fleet.protocol.http import UPLOAD_PATH, UPLOAD_PIECE_PATH, bearer
from rollout_fleet.weights.store.process_group import ProcessGroup
from tests.support.generating import sample
from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import save_toy
from tests.support.models.training_steps import toy_model_at
from tests.support.rig import TOKEN
from tests.unit.staging.syncing import holds, sync

pytestmark = pytest.mark.virtual_time


def publisher_through(fleet):
    target = GatewayTarget(fleet._gateway, partial(wait_on, asyncio.get_running_loop()))
    return Publisher(target, ProcessGroup())


@pytest.fixture
async def replicas(rig):
    return [await rig.add_replica() for _ in range(3)]


@pytest.fixture
async def uploading(rig, replicas, monkeypatch):
    """Returns a function that uploads a version. That returns its update, and the replicas, taker first."""
    monkeypatch.setattr("rollout_fleet.client.publish.targets.PIECE_BYTES", 100)
    fleet = await rig.add_gateway()
    rig.publisher = publisher_through(fleet)
    shutil.rmtree(rig.store)

    async def upload(number, among=replicas):
        update = await rig.write(toy_model_at(number), number)
        (taker,) = [each for each in among if update.uri in (await each.agent_status()).uploads]
        for each in among:
            await each.direct(peers=() if each is taker else (taker.server.url,))
        return update, [taker, *(each for each in among if each is not taker)]

    await asyncio.sleep(0.1)  # The gateway hears of all three.
    return upload


async def test_with_no_store_versions_go_through_the_gateway_and_leave_nothing_behind(uploading, replicas):
    sizes = []
    for number in (1, 2, 3):
        update, (taker, *others) = await uploading(number)
        swap, *_ = await sync([taker, *others], update)
        sizes.append(swap.bytes)

    assert all(holds(replica, 3) for replica in replicas)
    assert sizes[2] < sizes[0] / 3
    await taker.until(lambda _: not list(taker.stage.glob("uploads/*/*")))


async def test_an_upload_begins_again_elsewhere_if_its_replica_is_lost(uploading, monkeypatch):
    update, (taker, *others) = await uploading(1)
    await sync([taker, *others], update)
    loop, write = asyncio.get_running_loop(), Uploads.write

    def lose_the_replica(*_):
        monkeypatch.setattr(Uploads, "write", write)
        wait_on(loop, taker.server.stop_listening())

    monkeypatch.setattr(Uploads, "write", lose_the_replica)
    update, replicas = await uploading(2, others)
    await sync(replicas, update)

    assert all(holds(replica, 2) for replica in others)


async def test_an_upload_that_nobody_has_is_a_local_failure(rig, replica):
    update = rig.update(1, uri="upload:///1-1")
    failure = (await replica.offer(update)).failures[update.id]

    assert (failure.local, "uploaded to another replica" in failure.message) == (True, True)


@pytest.mark.parametrize("query", [{"file": "../state.json"}, {"offset": "-1"}, {"version": "x"}])
async def test_an_upload_writes_only_plain_files_of_its_own_folder(rig, replica, query):
    post = partial(rig.session.post, headers=bearer(TOKEN))
    async with post(replica.server.url + UPLOAD_PATH, json={"version": {"epoch": 1, "version": 1}}) as begun:
        assert begun.ok
    query = {"epoch": "1", "version": "1", "file": "a.json", "offset": "0"} | query
    async with post(replica.server.url + UPLOAD_PIECE_PATH, params=query, data=b"x") as response:
        assert (response.status, list(replica.stage.glob("uploads/*/*"))) == (400, [])


async def test_an_upload_needs_the_token(rig, replica):
    fleet = await rig.add_gateway(token="another")
    rig.publisher = publisher_through(fleet)

    with pytest.raises(FleetError, match="needs the fleet's token"):
        await rig.write(toy_model_at(1), 1)


async def test_a_trainer_in_the_replicas_pod_writes_into_the_folder_that_they_share(
    rig, replica, fleet, tmp_path, monkeypatch
):
    monkeypatch.setenv("ROLLOUT_FLEET_POD_IP", "127.0.0.1")
    monkeypatch.setenv("ROLLOUT_FLEET_UPLOADS", str(replica.stage / "uploads"))
    monkeypatch.setattr("rollout_fleet.client.publish.targets.UPLOAD_PIECE_PATH", "/no/such/route")
    publisher = publisher_through(fleet)
    contents = publisher.copy(Source(save_toy(tmp_path / "3", 3)))
    source = await asyncio.to_thread(publisher.write, WeightVersion(1, 3), contents)
    await replica.swap(rig.update(3, uri=source.uri, digest=source.digest))

    assert (await sample(fleet)).sampled_ids == cold_tokens(3, 8)
