"""What the operator and the kubelet can tell an agent, and what nobody can."""

import asyncio

import pytest

from rollout_fleet.agent.engine.vllm.driver import VllmEngine
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.protocol.http import bearer
from rollout_fleet.runtime import clock
from tests.support.generating import sample, start_generating
from tests.support.models.toy_serving import assert_serves
from tests.support.rig import TOKEN

pytestmark = pytest.mark.virtual_time


async def test_a_new_replica_serves_nothing_until_it_has_the_target(rig, save_weights):
    first = await rig.add_replica()
    target = (await first.swap(save_weights(3))).proven
    await first.server.stop()
    late = await rig.add_replica(serve=False)
    waiting = asyncio.create_task(assert_serves(await rig.add_gateway(), 3))
    await asyncio.sleep(0.1)

    assert (waiting.done(), (await late.agent_status()).activity) == (False, "Waiting for the operator.")
    await late.direct(target=target)
    await waiting


async def test_a_pause_does_not_wait_for_a_swap_to_drain(replica, fleet, save_weights):
    running = await start_generating(fleet, replica, max_tokens=50_000)
    update = save_weights(1, "Drain")
    await replica.direct(candidate=update, may_swap_to=update.id)
    await replica.until(lambda status: status.swapping)
    await replica.direct(state=FleetState.PAUSED)

    assert (await asyncio.wait_for(running, 5))[0].finish_reason == "abort"


async def test_no_request_slips_into_an_engine_that_is_still_applying_a_pause(replica, fleet, monkeypatch):
    may_resume = asyncio.Event()
    monkeypatch.setattr(VllmEngine, "resume", lambda _: may_resume.wait())  # the last step of an abort
    await replica.direct(state=FleetState.PAUSED)
    await asyncio.sleep(0.1)
    await replica.direct(state=FleetState.SERVING)
    waiting = asyncio.create_task(sample(fleet))
    await asyncio.sleep(1)
    assert not waiting.done()
    may_resume.set()

    assert (await waiting).finish_reason == "length"


async def test_a_late_push_does_nothing(replica, fleet):
    await replica.direct(generation=10)
    await replica.direct(generation=9, state=FleetState.PAUSED)

    await assert_serves(fleet, 0)


async def test_a_drain_refuses_new_requests_and_waits_for_running_ones(rig, replica, fleet):
    running = await start_generating(fleet, replica, max_tokens=100)
    async with rig.session.post(replica.server.url + "/drain", headers=bearer(TOKEN)) as response:
        assert (response.status, replica.simulated.sequences) == (204, set())

    assert (await running)[0].finish_reason == "length"
    assert not (await replica.agent_status()).in_rotation


@pytest.mark.parametrize("path", ["/pause", "/collective_rpc", "/fleet/exit"])
async def test_not_even_the_token_reaches_the_engines_own_control_routes(rig, replica, path):
    async with rig.session.post(replica.server.url + path, headers=bearer(TOKEN)) as response:
        assert response.status == 404


async def test_a_timed_pause_ends_with_no_operator(replica):
    await replica.direct(state=FleetState.PAUSED, paused_until=clock.time() + 3600)
    await replica.until(lambda status: status.state is FleetState.PAUSED)
    await replica.direct(paused_until=clock.time() + 1)

    await replica.until(lambda status: status.state is FleetState.SERVING)
