"""Where the gateway sends requests, and how they wait. The engines are simulated."""

import asyncio

import pytest

from rollout_fleet import AsyncFleet, Fleet
from tests.support.contracts.engine_contract import sample
from tests.support.waiting import soon
from tests.unit.gateway.test_continuation import post

LONG = {"prompt": [1], "max_tokens": 50_000}


async def fleet_of(rig, *slots):
    for each in slots:
        await rig.add_replica(slots=each)
    return await connect(rig)


async def connect(rig):
    fleet = await rig.add_gateway()

    async def knows_all():
        return (await fleet._gateway.capacity()).slots == sum(
            each.simulated.layout.slots for each in rig.replicas
        )

    await soon(knows_all)
    return fleet


def loads(rig):
    return [len(replica.simulated.sequences) for replica in rig.replicas]


@pytest.fixture
async def hold():
    """Starts requests that go on until the test ends."""
    tasks = []

    def start(call):
        tasks.append(asyncio.ensure_future(call))
        return tasks[-1]

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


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


async def test_requests_queue_in_order_up_to_a_bound_and_one_that_leaves_frees_its_place(
    rig, hold, monkeypatch
):
    monkeypatch.setattr("rollout_fleet.gateway.routing.dispatch.MAX_QUEUED", 3)
    await fleet_of(rig, 1)
    running = [hold(post(rig, LONG)) for _ in range(2)]
    await soon(lambda: loads(rig) == [2])
    queued = []
    for token in (5, 6, 7):
        queued.append(hold(post(rig, {"prompt": [token], "max_tokens": 1})))
        await asyncio.sleep(0.03)
    async with rig.session.post(rig.gateway.url + "/v1/completions", json=LONG) as refused:
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    async with rig.session.post(rig.gateway.url + "/tokenize", json={"prompt": "a"}) as lookup:
        assert lookup.ok

    queued.pop(1).cancel()
    await asyncio.sleep(0.03)
    queued.append(hold(post(rig, {"prompt": [8], "max_tokens": 1})))
    await asyncio.sleep(0.03)
    for task in running:
        task.cancel()
    assert [status for status, _ in await asyncio.gather(*queued)] == [200] * 3
    assert [request["prompt"][0] for request in rig.replicas[0].simulated.requests][2:] in (
        [5, 7, 8],
        [7, 5, 8],
    )


async def test_a_request_that_names_a_version_takes_its_turn_among_the_others(rig, hold):
    fleet = await fleet_of(rig, 1)

    async def caller():
        while True:
            await sample(fleet, max_tokens=2)

    for _ in range(6):
        hold(caller())
    await soon(lambda: len(rig.replicas[0].simulated.requests) > 6)

    assert (await asyncio.wait_for(post(rig, {"prompt": [1], "max_tokens": 1}, X_Weight_Version="0"), 3))[
        0
    ] == 200


async def test_a_small_call_does_not_queue_behind_a_large_one(rig, hold):
    fleet = await fleet_of(rig, 2)
    hold(fleet.generate([[1]] * 100, max_tokens=10))
    await soon(lambda: loads(rig) == [3])
    await sample(fleet, max_tokens=1)

    assert len(rig.replicas[0].simulated.requests) < 15


async def test_a_long_request_outlives_gateway_losses_that_are_far_apart(rig, replica, monkeypatch):
    for name, seconds in {"_OUTAGE_SECONDS": 0.15, "_SERVED_SECONDS": 0.1}.items():
        monkeypatch.setattr(f"rollout_fleet.client.connection.gateway.{name}", seconds)
    running = asyncio.create_task(sample(await connect(rig), max_tokens=200))
    for tries in (1, 2):
        await soon(lambda tries=tries: len(replica.simulated.requests) == tries)
        await asyncio.sleep(0.2)
        await rig.gateway.stop_listening()
        await rig.gateway.listen()

    assert (await running).finish_reason == "length"


async def test_the_client_waits_out_a_full_queue(rig, monkeypatch):
    monkeypatch.setattr("rollout_fleet.gateway.routing.dispatch.MAX_QUEUED", 2)
    fleet = await fleet_of(rig, 2)

    assert len(await fleet.generate([[1]] * 12, max_tokens=3)) == 12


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


async def test_callers_on_many_threads_wait_only_for_their_own_results(rig, replica, fleet):
    with Fleet.connect(url=rig.gateway.url) as shared:
        slow = asyncio.create_task(asyncio.to_thread(shared.generate, [1], max_tokens=50_000))
        await soon(lambda: loads(rig) == [1])
        quick = await asyncio.gather(
            *(asyncio.to_thread(shared.generate, [[n]] * n, max_tokens=n) for n in (2, 3, 4))
        )

        assert [[len(group[0].token_ids) for group in groups] for groups in quick] == [
            [3] * 2,
            [4] * 3,
            [5] * 4,
        ]
        assert not slow.done()
        await fleet.abort()
        await slow
