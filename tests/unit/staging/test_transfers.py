"""Weights between agents, and from a publisher through the gateway. The engines are simulated."""

import asyncio
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rollout_fleet import FleetError, WeightVersion
from rollout_fleet.agent.sources.uploads import Uploads
from rollout_fleet.agent.staging import fetcher
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publish.publisher import Publisher
from rollout_fleet.client.publish.targets import GatewayTarget
from rollout_fleet.controller.plan.peer_plan import FAN_OUT, plan_peers
from rollout_fleet.controller.plan.views import PodView, ReplicaView
from rollout_fleet.protocol.http import UPLOAD_PATH, UPLOAD_PIECE_PATH, bearer
from rollout_fleet.protocol.replica import BASE_UPDATE, AgentStatus
from rollout_fleet.weights.store.process_group import ProcessGroup
from tests.support.models.toy_weights import toy_tensors
from tests.support.rig import TOKEN
from tests.support.simulated_engine import fingerprint


def model(step):
    """Each is a small change from the last."""
    tensors = {name: torch.from_numpy(array) for name, array in toy_tensors(1).items()}
    tensors["model.norm.weight"][0] = step
    return tensors


def holds(replica, step):
    return replica.simulated.weights == fingerprint(
        {name: each.numpy() for name, each in model(step).items()}
    )


@pytest.fixture
async def line(rig):
    """Three replicas, each of which copies from the one before."""
    for _ in range(3):
        await rig.add_replica()
    for parent, child in zip(rig.replicas, rig.replicas[1:], strict=False):
        await child.direct(peers=(parent.server.url,))
    return rig.replicas


async def sync(replicas, update):
    agent_statuses = await asyncio.gather(*(replica.swap(update) for replica in reversed(replicas)))
    return [agent_status.last_swap for agent_status in reversed(agent_statuses)]


async def test_only_the_root_reads_the_store_and_a_delta_travels_as_a_delta(rig, line):
    full = await sync(line, await rig.write(model(0), 0))
    delta = await sync(line, await rig.write(model(1), 1))

    for root, *others in (full, delta):
        assert [(swap.bytes, swap.peer_bytes) for swap in others] == [(0, root.bytes)] * 2
    assert delta[0].bytes < full[0].bytes / 3
    assert all(holds(replica, 1) for replica in line)


async def test_a_stalled_replica_and_a_late_joiner_catch_up_with_the_store_cleaned(rig, line):
    root, stalled, _ = line
    await sync([root, stalled], await rig.write(model(3), 3))
    for number in (4, 5, 6):
        target = (await root.swap(await rig.write(model(number), number))).proven
    shutil.rmtree(rig.store)
    late = await rig.add_replica(serve=False)
    await late.direct(target=target, peers=(stalled.server.url,))
    await stalled.direct(target=target, min_version=target.version)

    swaps = [
        (
            await each.until(
                lambda agent_status: agent_status.serving == target.version and not agent_status.swapping
            )
        ).last_swap
        for each in (stalled, late)
    ]
    assert holds(stalled, 6) and holds(late, 6)
    assert swaps[0].peer_bytes < swaps[1].peer_bytes


@pytest.mark.parametrize("trouble", ["dead", "idle", "rotten copy", "rotten piece", "waits for its child"])
async def test_the_store_stands_in_for_a_peer_in_trouble(rig, line, monkeypatch, trouble):
    monkeypatch.setattr("rollout_fleet.agent.sources.peers.HOLD_SECONDS", 0.02)
    monkeypatch.setattr("rollout_fleet.agent.sources.peers.PATIENCE_SECONDS", 0.3)
    root, child, _ = line
    if trouble == "rotten piece":
        await sync([root, child], await rig.write(model(0), 0))
    update = await rig.write(model(1), 1)
    if trouble == "dead":
        await root.server.stop()
    if trouble == "waits for its child":
        await root.direct(peers=(child.server.url,), candidate=update)
    if trouble.startswith("rotten"):
        await root.offer(update)
        (path,) = root.stage.glob("copies/*.base" if trouble == "rotten copy" else "pieces/*")
        with path.open("r+b") as file:
            file.write(b"rot")

    assert (await child.swap(update)).serving == update.version
    assert holds(child, 1)


async def test_a_child_waits_for_a_parent_that_is_slow_but_advancing(rig, line, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.sources.peers.HOLD_SECONDS", 0.02)
    monkeypatch.setattr("rollout_fleet.agent.sources.peers.PATIENCE_SECONDS", 0.4)
    monkeypatch.setattr(fetcher, "_POLL_SECONDS", 0.02)
    update = await rig.write(model(1), 1)
    (rig.store / "epoch-1").rename(rig.store / "late")
    swaps = asyncio.create_task(sync(line, update))
    await asyncio.sleep(1)
    (rig.store / "late").rename(rig.store / "epoch-1")

    assert [swap.bytes > 0 for swap in await swaps] == [True, False, False]


async def test_a_candidate_that_is_withdrawn_does_not_hold_up_the_next(rig, replica):
    await replica.direct(candidate=rig.update(1))
    await replica.until(lambda agent_status: "Waiting for files" in agent_status.activity)

    assert (await replica.swap(await rig.write(model(2), 2))).serving == WeightVersion(1, 2)


@pytest.fixture
async def uploading(rig, line, monkeypatch):
    """Publishes with no store. Returns the release, and the replicas with the one that took it first."""
    monkeypatch.setattr("rollout_fleet.client.publish.targets.PIECE_BYTES", 100)
    fleet = await rig.add_gateway()
    rig.publisher = Publisher(
        GatewayTarget(fleet._gateway, partial(wait_on, asyncio.get_running_loop())), ProcessGroup()
    )
    shutil.rmtree(rig.store)

    async def upload(number, among=line):
        update = await rig.write(model(number), number)
        (taker,) = [each for each in among if update.uri in (await each.agent_status()).uploads]
        for each in among:
            await each.direct(peers=() if each is taker else (taker.server.url,))
        return update, [taker, *(each for each in among if each is not taker)]

    await asyncio.sleep(0.1)  # the gateway hears of all three
    return upload


async def test_with_no_store_versions_go_through_the_gateway_and_leave_nothing_behind(uploading, line):
    sizes = []
    for number in (1, 2, 3):
        update, replicas = await uploading(number)
        sizes.append((await sync(replicas, update))[0].bytes)

    assert all(holds(replica, 3) for replica in line)
    assert sizes[2] < sizes[0] / 3
    await replicas[0].until(lambda _: not list(replicas[0].stage.glob("uploads/*/*")))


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
    rig.publisher = Publisher(
        GatewayTarget(fleet._gateway, partial(wait_on, asyncio.get_running_loop())), ProcessGroup()
    )

    with pytest.raises(FleetError, match="needs the fleet's token"):
        await rig.write(model(1), 1)


@given(st.lists(st.none() | st.booleans(), min_size=1, max_size=40), st.integers(0, 40))
def test_peers_form_one_tree_of_bounded_fan_out_with_the_upload_at_its_root(in_rotation, taker):
    candidate = replace(BASE_UPDATE, uri="upload:///1-1")
    replicas = [
        ReplicaView(
            PodView(f"pod-{index}", str(index), agent_url=f"http://10.0.0.{index}:8080"),
            None
            if serves is None
            else AgentStatus(in_rotation=serves, uploads=(candidate.uri,) * (index == taker)),
        )
        for index, serves in enumerate(in_rotation)
    ]
    plan = plan_peers(replicas, BASE_UPDATE, candidate)
    answering = {each.pod.agent_url: each.pod.uid for each in replicas if each.agent_status}
    parents = {uid: answering[url] for uid, (url,) in plan.items()}

    def root_of(uid, depth=0):
        assert depth <= 3
        return root_of(parents[uid], depth + 1) if uid in parents else uid

    roots = set(map(root_of, answering.values()))
    assert roots == {str(taker)} if str(taker) in answering.values() else len(roots) <= 1
    assert all(list(parents.values()).count(uid) <= FAN_OUT for uid in parents.values())
