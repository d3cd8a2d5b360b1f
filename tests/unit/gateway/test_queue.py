"""The gateway's queue: its order, its bounds, and requests that name many different versions."""

import asyncio

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.gateway.routing import dispatch
from rollout_fleet.gateway.routing.request_queue import RequestQueue
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.runtime import clock
from tests.support.generating import sample
from tests.support.waiting import soon
from tests.unit.gateway.calls import LONG, SHORT, fleet_of, loads, post

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def waiting(monkeypatch):
    """The tickets of the requests that have joined the queue."""
    tickets, add = set(), RequestQueue.add

    def add_and_note(queue, ticket, assignment):
        tickets.add(ticket)
        add(queue, ticket, assignment)

    monkeypatch.setattr(RequestQueue, "add", add_and_note)
    return tickets


@pytest.mark.parametrize("epoch", [2, 0], ids=["versions to come", "earlier versions"])
async def test_a_request_costs_the_same_however_many_versions_are_waited_for(
    rig, hold, waiting, save_weights, monkeypatch, epoch
):
    await fleet_of(rig, 1)
    await rig.replicas[0].swap(save_weights(1))
    for _ in range(2):
        hold(post(rig, LONG, X_Min_Weight_Version="1:1"))
    await soon(lambda: loads(rig) == [2])
    looks, allows = [], VersionConstraint.allows
    monkeypatch.setattr(VersionConstraint, "allows", lambda *arguments: looks.append(1) or allows(*arguments))
    waiting.clear()
    for number in range(300):
        hold(post(rig, SHORT, X_Min_Weight_Version=f"{epoch}:{number}"))
    await soon(lambda: len(waiting) == 300)

    assert len(looks) < 10 * 300


async def test_a_new_version_serves_refuses_or_keeps_each_request_by_its_own_constraint(
    rig, replica, fleet, hold, waiting, save_weights
):
    headers = [
        {name: f"1:{number}"} for name in ("X_Min_Weight_Version", "X_Weight_Version") for number in (1, 2, 3)
    ]
    requests = [hold(post(rig, SHORT, **each)) for each in headers]
    await soon(lambda: len(waiting) == 6)
    await replica.swap(save_weights(2))
    await soon(lambda: sum(each.done() for each in requests) == 4)

    statuses = [each.result()[0] if each.done() else None for each in requests]
    assert statuses == [200, 200, None, 409, 200, None]
    assert (await sample(fleet)).versions[-1] == WeightVersion(1, 2)


async def test_requests_for_versions_to_come_leave_room_in_the_queue(rig, hold, waiting, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_QUEUED", 4)
    await fleet_of(rig, 1)
    running = [hold(post(rig, LONG)) for _ in range(2)]
    await soon(lambda: loads(rig) == [2])
    early = [hold(post(rig, SHORT, X_Min_Weight_Version=f"1:{number}")) for number in range(4)]
    await soon(lambda: [each.result()[0] for each in early if each.done()] == [429, 429])
    plain = hold(post(rig, SHORT))
    await soon(lambda: len(waiting) == 3)
    for task in running:
        task.cancel()

    assert (await asyncio.wait_for(plain, 5))[0] == 200


async def test_requests_queue_in_order_up_to_a_bound_and_one_that_leaves_frees_its_place(
    rig, hold, monkeypatch
):
    monkeypatch.setattr(dispatch, "MAX_QUEUED", 3)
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
    prompts = [request["prompt"][0] for request in rig.replicas[0].simulated.requests]
    assert prompts[2:] in ([5, 7, 8], [7, 5, 8])  # the first two get their slots at the same moment


async def test_a_request_that_names_a_version_takes_its_turn_among_the_others(rig, hold):
    fleet = await fleet_of(rig, 1)

    async def caller():
        while True:
            await sample(fleet, max_tokens=2)

    for _ in range(6):
        hold(caller())
    await soon(lambda: len(rig.replicas[0].simulated.requests) > 6)

    status, _ = await asyncio.wait_for(post(rig, SHORT, X_Weight_Version="0"), 3)
    assert status == 200


async def test_a_small_call_does_not_queue_behind_a_large_one(rig, hold):
    fleet = await fleet_of(rig, 2)
    hold(fleet.generate([[1]] * 100, max_tokens=10))
    await soon(lambda: loads(rig) == [3])
    await sample(fleet, max_tokens=1)

    assert len(rig.replicas[0].simulated.requests) < 15


async def test_the_client_waits_out_a_full_queue(rig, monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_QUEUED", 2)
    fleet = await fleet_of(rig, 2)

    assert len(await fleet.generate([[1]] * 12, max_tokens=3)) == 12


async def test_a_request_for_a_version_that_never_comes_ends_after_ten_minutes(rig, fleet):
    began = clock.monotonic()
    status, response = await post(rig, SHORT, X_Min_Weight_Version="1:1")

    assert (status, response["error"]["message"]) == (503, "No replica came to serve version 1:1.")
    assert clock.monotonic() - began == pytest.approx(600, abs=1)
