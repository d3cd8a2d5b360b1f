"""Where the gateway sends requests, and how a client outlives a gateway. The engines are simulated."""

import asyncio

import pytest

from rollout_fleet import AsyncFleet, Fleet
from tests.support.generating import sample
from tests.support.waiting import soon
from tests.unit.gateway.calls import connect, fleet_of, loads, post

pytestmark = pytest.mark.virtual_time


async def test_replicas_fill_by_their_capacity(rig, hold):
    fleet = await fleet_of(rig, 2, 6)
    hold(fleet.generate([[1]] * 8, max_tokens=50_000))

    await soon(lambda: loads(rig) == [2, 6])


async def test_a_group_stays_together_until_that_would_leave_a_slot_idle(rig, hold):
    fleet = await fleet_of(rig, 8, 8)
    hold(fleet.generate([1], group_size=6, max_tokens=50_000))
    await soon(lambda: sorted(loads(rig)) == [0, 6])
    hold(fleet.generate([2], group_size=10, max_tokens=50_000))

    await soon(lambda: loads(rig) == [8, 8])


async def test_two_gateways_send_a_session_to_one_replica(rig):
    await fleet_of(rig, 8, 8, 8)
    gateways = [rig.gateway, await connect(rig) and rig.gateway]
    for session in range(1, 13):
        for rig.gateway in gateways * 2:
            await post(rig, {"prompt": [session], "max_tokens": 1}, X_Session_ID=f"session {session}")
    seen = [{request["prompt"][0] for request in replica.simulated.requests} for replica in rig.replicas]

    assert sum(map(len, seen)) == 12
    assert max(map(len, seen)) < 12


async def test_a_gateway_finds_the_slots_that_another_has_left_free(rig, hold):
    first, second = await fleet_of(rig, 4, 4), await connect(rig)
    hold(first.generate([1], group_size=4, max_tokens=50_000))
    await soon(lambda: sorted(loads(rig)) == [0, 4])
    hold(second.generate([[2]] * 4, max_tokens=50_000))

    await soon(lambda: loads(rig) == [4, 4])


async def test_a_long_request_outlives_gateway_losses_that_are_far_apart(rig):
    """The client gives up after five minutes of failures, but not if it was being served in between."""
    replica = await rig.add_replica(step_seconds=2)
    running = asyncio.create_task(sample(await connect(rig), max_tokens=160))
    for tries, seconds in ((1, 6), (2, 305)):
        await soon(lambda tries=tries: len(replica.simulated.requests) == tries)
        await asyncio.sleep(seconds)
        await rig.gateway.stop_listening()
        await rig.gateway.listen()
    replica.simulated.step_seconds = 0.002

    assert (await running).finish_reason == "length"


async def test_the_client_goes_on_over_the_loss_of_one_of_two_gateways(rig, replica):
    gateways = [await connect(rig) and rig.gateway for _ in range(2)]

    async def as_a_service(reader, writer):
        async def pipe(source, sink):
            try:
                while data := await source.read(2**16):
                    sink.write(data)
            finally:
                sink.transport.abort()

        gateways.append(gateway := gateways.pop(0))
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", gateway.port)
        await asyncio.gather(pipe(reader, far_writer), pipe(far_reader, writer), return_exceptions=True)

    async with await asyncio.start_server(as_a_service, "127.0.0.1") as service:
        url = f"http://127.0.0.1:{service.sockets[0].getsockname()[1]}"
        async with await AsyncFleet.connect(url=url) as fleet:
            running = asyncio.create_task(fleet.generate([[1]] * 6, max_tokens=100))
            await soon(lambda: loads(rig) == [6])
            await gateways.pop().stop()

            assert [len(group[0].sampled_ids) for group in await running] == [100] * 6
    assert len(replica.simulated.requests) == 9


@pytest.mark.virtual_time(False)
async def test_callers_on_many_threads_wait_only_for_their_own_results(rig, replica, fleet):
    with Fleet.connect(url=rig.gateway.url) as shared:
        slow = asyncio.create_task(asyncio.to_thread(shared.generate, [1], max_tokens=50_000))
        await soon(lambda: loads(rig) == [1])
        quick = await asyncio.gather(
            *(asyncio.to_thread(shared.generate, [[n]] * n, max_tokens=n) for n in (2, 3, 4))
        )

        lengths = [[len(group[0].token_ids) for group in groups] for groups in quick]
        assert lengths == [[3] * 2, [4] * 3, [5] * 4]
        assert not slow.done()
        await fleet.abort()
        await slow
