"""The limit on requests in flight, which a stream and a plain call to generate() both keep."""

import asyncio

import pytest

from rollout_fleet.client.sampling.limiter import ConcurrencyLimiter
from rollout_fleet.protocol.http import backlog_for

pytestmark = pytest.mark.virtual_time


async def start_requests(limiter, count):
    """Returns requests that run until they are cancelled, and the list of those that were admitted."""
    admitted = []

    async def request(number):
        async with limiter.admitted():
            admitted.append(number)
            await asyncio.Event().wait()

    requests = [asyncio.create_task(request(number)) for number in range(count)]
    await asyncio.sleep(1)
    return requests, admitted


async def test_requests_are_admitted_in_order_as_others_end_and_as_the_fleet_grows():
    limiter = ConcurrencyLimiter(limit=1)
    requests, admitted = await start_requests(limiter, 9)
    assert (admitted, limiter.queued) == ([0], 8)

    requests[1].cancel()
    requests[0].cancel()
    await asyncio.sleep(1)
    assert admitted == [0, 2]

    limiter.fit_to(slots=2)
    await asyncio.sleep(1)
    assert admitted == [0, 2, 3, 4]


async def test_a_request_that_is_cancelled_as_it_is_admitted_passes_its_place_on():
    limiter = ConcurrencyLimiter()
    requests, admitted = await start_requests(limiter, 3)
    limiter.fit_to(slots=0)
    requests[0].cancel()
    await asyncio.sleep(1)

    assert admitted == [1]


def test_the_limit_stays_while_the_fleet_has_no_slots():
    limiter = ConcurrencyLimiter()
    limiter.fit_to(slots=16)
    limiter.fit_to(slots=0)

    assert limiter.limit == 16 + backlog_for(16)


async def test_a_large_call_keeps_the_fleet_full_and_no_more(rig, monkeypatch):
    await rig.add_replica(slots=4)
    fleet = await rig.add_gateway()
    gateway = fleet._sampler.gateway
    send = gateway.generate
    in_flight = [0]

    async def counted(*arguments):
        in_flight.append(in_flight[-1] + 1)
        reply = await send(*arguments)
        in_flight.append(in_flight[-1] - 1)
        return reply

    monkeypatch.setattr(gateway, "generate", counted)
    groups = await fleet.generate([[1]] * 10, group_size=2, max_tokens=2)

    assert (len(groups), max(in_flight)) == (10, 4 + backlog_for(4))
