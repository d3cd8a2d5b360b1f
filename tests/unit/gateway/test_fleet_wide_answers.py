"""A gateway says that the fleet is healthy, or has done something, only if that is true."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from rollout_fleet.agent.multinode.follower import build_follower
from rollout_fleet.protocol.http import ABORT_PATH, HEALTH_PATH, LIVE_PATH, RESET_CACHE_PATH, bearer
from tests.support.processes import free_port
from tests.support.rig import TOKEN
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time

both_calls = pytest.mark.parametrize("path", [ABORT_PATH, RESET_CACHE_PATH])


async def call(rig, path, method="POST"):
    async with rig.session.request(method, rig.gateway.url + path, headers=bearer(TOKEN)) as response:
        return response.status, await response.text()


async def hears(rig, path, expected, method="POST"):
    async def is_so():
        status, text = await call(rig, path, method)
        return expected in f"{status} {text}"

    await soon(is_so)


@both_calls
async def test_a_call_to_all_replicas_fails_when_there_is_none(rig, path):
    await rig.add_gateway()

    assert (await call(rig, path))[0] == 503


@both_calls
async def test_it_fails_for_as_long_as_one_replica_is_out_of_reach(rig, replica, path):
    other = await rig.add_replica()
    await rig.add_gateway()
    await hears(rig, path, '"replicas": 2')
    await other.server.stop_listening()
    await asyncio.sleep(0.2)  # for the gateway to notice
    status, text = await call(rig, path)

    assert (status, "1 of 2 replicas" in text) == (503, True)
    await other.server.listen()
    await hears(rig, path, '"replicas": 2')


async def test_a_follower_and_a_pod_whose_agent_has_not_started_are_not_waited_for(rig, replica, tmp_path):
    follower = await rig.serve(
        build_follower(leader=replica.server.url, stage=tmp_path, store=None, token=TOKEN)
    )
    starting = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
    rig.replicas += [SimpleNamespace(server=each) for each in (follower, starting)]
    await rig.add_gateway()

    assert await call(rig, RESET_CACHE_PATH) == (200, '{"success": true, "replicas": 1}')


async def test_health_waits_for_an_engine_and_the_gateways_own_routes_do_not(rig):
    loading = await rig.serve(web.Application())
    await (await rig.add_replica(loading.url, serve=False)).direct()
    await rig.add_gateway()
    await hears(rig, ABORT_PATH, "200")
    routes = [(HEALTH_PATH, "GET"), (LIVE_PATH, "GET"), ("/finish_session", "POST")]

    assert [(await call(rig, *route))[0] for route in routes] == [503, 200, 200]
    await rig.add_replica()
    await hears(rig, HEALTH_PATH, "200", "GET")


async def test_an_engine_that_waits_for_a_trainers_next_version_is_healthy(rig):
    replica = await rig.add_replica(serve=False)
    await replica.direct(target=rig.update(1, uri="transfer://a-group/1", digest="sent-once"))
    await replica.until(lambda status: status.failures and not status.in_rotation)
    await rig.add_gateway()

    await hears(rig, HEALTH_PATH, "200", "GET")
