"""A pod's check that its NetworkPolicy is enforced. The cluster tier runs it where nothing enforces one."""

import pytest

from rollout_fleet.agent.network_check import check_network
from rollout_fleet.gateway import network_check
from rollout_fleet.protocol import http
from rollout_fleet.protocol.network_check import CLOSED_PORT, NETWORK_CHECK_PATH
from rollout_fleet.runtime.http.server import build_server
from tests.support.processes import free_port, loopback_address
from tests.support.rig import TOKEN
from tests.unit.agent.pods import pod_spec


@pytest.fixture
def check(rig, monkeypatch):
    pod_ip, port, connects = loopback_address(), free_port(), network_check._connects

    async def discover():
        return [f"http://{pod_ip}:{port}"]

    async def check(drops):
        """`drops` stands in for the network plugin, and is asked about each connection's port."""

        async def through_the_plugin(host, port):
            return not drops(port) and await connects(host, port)

        monkeypatch.setattr(network_check, "_connects", through_the_plugin)
        network_check.add_to(app := build_server(), discover)
        return await check_network((await rig.serve(app)).url, TOKEN, pod_ip, port)

    return check


@pytest.mark.virtual_time
async def test_a_pod_whose_closed_port_can_be_reached_does_not_start(check):
    assert "requireNetworkPolicy" in await check(lambda _: False)


@pytest.mark.virtual_time
async def test_a_pod_starts_under_a_policy_that_takes_effect_a_moment_late(check):
    tries = iter([False, False])

    assert await check(lambda port: port == CLOSED_PORT and next(tries, True)) is None


@pytest.mark.virtual_time
async def test_a_pod_that_cannot_be_reached_at_all_is_not_taken_to_be_protected(check):
    assert "cannot be checked" in await check(lambda _: True)


@pytest.mark.virtual_time
async def test_a_gateway_dials_only_the_fleets_own_pods(rig, fleet):
    url, body = rig.gateway.url + NETWORK_CHECK_PATH, {"pod_ip": loopback_address()}
    async with rig.session.post(url, json=body, headers=http.bearer(TOKEN)) as response:
        assert "among the fleet's pods" in await response.text()


@pytest.mark.parametrize(
    ("parallelism", "steps"),
    [
        ({"tensor": 2}, ["plugin", "agent"]),
        ({"tensor": 2, "nodes": 2}, ["plugin", "network", "agent"]),
        ({"tensor": 2, "nodes": 2, "requireNetworkPolicy": False}, ["plugin", "agent"]),
    ],
)
def test_only_a_replica_of_several_pods_is_checked(parallelism, steps):
    assert [each["name"] for each in pod_spec(parallelism=parallelism)["initContainers"]] == steps
