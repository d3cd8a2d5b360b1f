"""Failures that span the agent, the gateway and the pod. The engines are simulated."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from safetensors.numpy import save_file

from rollout_fleet import WeightVersion
from rollout_fleet.plugin import launch
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.pod_group import NodeRank
from rollout_fleet.protocol.replica import DRAIN_PATH, READY_PATH
from tests.support.generating import chunks_of, sample
from tests.support.models.toy_serving import assert_serves, has_made, hold_at
from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import toy_tensors
from tests.support.processes import free_port
from tests.support.rig import TOKEN
from tests.support.waiting import soon
from tests.unit.agent.pods import pod_spec
from tests.unit.gateway.calls import post

pytestmark = pytest.mark.virtual_time


def save_shards(folder, tensors):
    """Writes an index and one file for each tensor, and returns those files."""
    files = {name: f"model-{n:05}-of-{len(tensors):05}.safetensors" for n, name in enumerate(tensors, 1)}
    for name, file in files.items():
        save_file({name: tensors[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return [folder / file for file in files.values()]


async def probe(rig, replica, path):
    async with rig.session.get(replica.server.url + path) as response:
        return response.status


async def test_a_shard_that_comes_after_its_index_is_waited_for_while_serving(rig, replica, fleet):
    (folder := rig.store / "1").mkdir()
    shard = save_shards(folder, toy_tensors(1))[1]
    late = shard.rename(rig.store / "late")
    swap = asyncio.create_task(replica.swap(rig.update(1)))
    await replica.until(lambda status: f"{shard.name} is missing" in status.activity)
    await assert_serves(fleet, 0)
    late.rename(shard)
    await swap

    await assert_serves(fleet, 1)


async def test_a_rollback_reads_no_cache_of_any_earlier_version(rig, replica, fleet, save_weights):
    for number in (7, 10):
        await replica.swap(save_weights(number, "Keep"))
        assert [(await sample(fleet)).metadata["cached_tokens"] for _ in range(2)] == [0, 96]
    await replica.swap(rig.update(7, "Keep", id="rollback", version=WeightVersion(2, 7)))
    after = await sample(fleet)

    assert (after.versions[-1], after.metadata["cached_tokens"]) == (WeightVersion(2, 7), 0)
    assert after.sampled_ids == cold_tokens(7, 8)


@pytest.mark.parametrize("loss", ["restart", "sleep"])
async def test_an_engine_that_lost_its_weights_serves_nothing_until_they_are_back(
    rig, replica, fleet, save_weights, loss
):
    engine = replica.simulated
    await replica.swap(save_weights(5))
    engine.may_load.clear()
    if loss == "restart":
        engine.restart()
    else:
        await replica.sleep()
    waking = asyncio.create_task(replica.wake())
    await soon(lambda: engine.loads == 2)
    waiting = asyncio.create_task(assert_serves(fleet, 5))

    assert ((await replica.agent_status()).state, list(engine.requests)) == (None, [])
    assert loss == "sleep" or await probe(rig, replica, READY_PATH) == 503
    engine.may_load.set()
    await asyncio.gather(waking, waiting)


@pytest.mark.parametrize(
    "more", [{"stop": "."}, {"frequency_penalty": 0.5}, {"structured_outputs": {"json": {}}}], ids=str
)
async def test_a_whole_answer_that_cannot_go_on_exactly_begins_again(rig, more):
    replica = await rig.add_replica()
    await rig.add_gateway()
    hold_at(engine := replica.simulated, 7)
    answer = asyncio.create_task(post(rig, {"prompt": [1], "max_tokens": 130} | more))
    await soon(lambda: has_made(engine, 7))
    engine.restart()
    engine.most, engine.step_seconds = 130, 0

    assert (await answer)[1]["choices"][0]["token_ids"] == cold_tokens(0, 130)
    assert [each["prompt"] for each in engine.requests] == [[1], [1]]


async def test_a_late_reply_has_the_spans_of_the_versions_that_sampled_it(rig, replica, fleet, save_weights):
    engine, may_reply = replica.simulated, asyncio.Event()
    run = engine._run

    async def run_and_dawdle(sequence, *arguments):
        await run(sequence, *arguments)
        engine.sequences.discard(sequence)
        await may_reply.wait()

    await replica.swap(save_weights(1))
    engine._run = run_and_dawdle
    hold_at(engine, 5)
    answer = asyncio.create_task(post(rig, {"prompt": [1], "max_tokens": 10}))
    await soon(lambda: has_made(engine, 5))
    await replica.swap(save_weights(2))
    engine.most = 10
    await soon(lambda: not engine.sequences)
    await replica.swap(save_weights(3))
    may_reply.set()
    (choice,) = (await answer)[1]["choices"]

    assert choice["token_ids"] == cold_tokens(1, 5) + cold_tokens(2, 10)[5:]
    assert choice["weight_versions"] == [
        {"version": "1", "epoch": 1, "start": 0, "end": 5},
        {"version": "2", "epoch": 1, "start": 5, "end": 10},
    ]


async def test_with_no_seed_each_replica_samples_with_its_own(replica, fleet):
    await fleet.generate([1], group_size=4, max_tokens=1)
    container = pod_spec()["containers"][0]
    (index,) = [each for each in container["env"] if each["name"] == "REPLICA_INDEX"]
    across_nodes = [launch.build_flags(NodeRank.of(f"policy-{pod}", 2), "")[3] for pod in range(8)]

    assert [each.get("seed") for each in replica.simulated.requests] == [None] * 4
    assert container["args"][-1] == "--seed=$(REPLICA_INDEX)" and "pod-index" in json.dumps(index)
    assert across_nodes == [f"--seed={pod // 2}" for pod in range(8)]


async def test_no_probe_kills_an_engine_however_long_its_model_loads(rig, world):
    looks = []

    async def still_loading(_):
        looks.append(None)
        return web.Response(status=503)

    (app := web.Application()).router.add_route("*", "/{path:.*}", still_loading)
    replica = await rig.add_replica((await rig.serve(app)).url, serve=False)
    await replica.direct()
    await soon(lambda: looks)
    world.clock.advance(3600)
    seen = len(looks)
    await soon(lambda: len(looks) > seen + 1)
    spec = pod_spec()
    deadly = [
        container[kind]["httpGet"]["path"]
        for container in spec["initContainers"] + spec["containers"]
        for kind in ("livenessProbe", "startupProbe")
        if kind in container
    ]

    assert [await probe(rig, replica, path) for path in (*deadly, READY_PATH)] == [200, 200, 503]


@pytest.mark.parametrize("ends_in_time", [True, False], ids=["they finish there", "they go on elsewhere"])
async def test_the_streams_of_a_deleted_pod_all_end_whole(rig, replica, fleet, ends_in_time):
    hold_at(engine := replica.simulated, 5)
    body = {"prompt": [1], "max_tokens": 10, "stream": True}
    streams = [await rig.session.post(rig.gateway.url + "/v1/completions", json=body) for _ in range(20)]
    await soon(lambda: has_made(engine, 5))
    other = await rig.add_replica()
    pre_stop = asyncio.ensure_future(rig.session.post(replica.server.url + DRAIN_PATH, headers=bearer(TOKEN)))
    await replica.until(lambda status: not status.in_rotation)
    assert not pre_stop.done()
    if ends_in_time:
        engine.most = 10
        (await pre_stop).release()
    else:
        pre_stop.cancel()
        await replica.server.stop()

    for stream in streams:
        choices = [chunk["choices"][0] for chunk in chunks_of(await stream.text())]
        assert [token for choice in choices for token in choice["token_ids"]] == cold_tokens(0, 10)
        assert choices[-1]["finish_reason"] == "length"
    assert len(other.simulated.requests) == (0 if ends_in_time else 20)


async def test_while_a_pod_is_pending_the_others_restart_once_and_then_wait(monkeypatch, capsys):
    """The kubelet starts a launcher again, after its back-off, each time that it ends."""
    starts, port, printed = [], free_port(), []

    async def start_engine(*command):
        starts.append(command)
        return SimpleNamespace(returncode=None, wait=asyncio.Event().wait, kill=lambda: None)

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_engine)

    def start(pod):
        return asyncio.create_task(launch.launch(["vllm"], NodeRank.of(pod, 2), "127.0.0.1", port))

    leader, follower = start("policy-0"), start("policy-1")
    try:
        await soon(lambda: len(starts) == 2)
        follower.cancel()
        assert await asyncio.wait_for(leader, 30) == 1
        capsys.readouterr()
        leader = start("policy-0")
        await soon(lambda: printed.append(capsys.readouterr().out) or "for policy-1" in "".join(printed))
        assert (leader.done(), len(starts)) == (False, 2)

        follower = start("policy-1")
        await soon(lambda: len(starts) == 4)
    finally:
        for task in (leader, follower):
            task.cancel()
        await asyncio.gather(leader, follower, return_exceptions=True)
