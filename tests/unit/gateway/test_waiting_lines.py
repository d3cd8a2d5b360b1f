"""The gateway's queue, when its requests name many different versions."""

# ruff: noqa: F811

import asyncio

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.gateway.routing import dispatch
from rollout_fleet.protocol.version_constraint import VersionConstraint
from tests.support.contracts.engine_contract import sample
from tests.support.waiting import soon
from tests.unit.gateway.test_continuation import post
from tests.unit.gateway.test_routing import LONG, fleet_of, hold, loads  # noqa: F401

SHORT = {"prompt": [1], "max_tokens": 1}


@pytest.fixture
def waiting(monkeypatch):
    """The tickets of the requests that have joined the queue."""
    tickets, join = set(), dispatch.WaitingLines.join

    def join_and_note(lines, ticket, call):
        tickets.add(ticket)
        join(lines, ticket, call)

    monkeypatch.setattr(dispatch.WaitingLines, "join", join_and_note)
    return tickets


@pytest.mark.parametrize("epoch", [2, 0], ids=["versions to come", "earlier versions"])
async def test_a_request_costs_the_same_however_many_versions_are_waited_for(
    rig,
    hold,
    waiting,
    save_weights,
    monkeypatch,
    epoch,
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


async def test_a_new_version_serves_refuses_or_keeps_each_request_by_its_own_demand(
    rig,
    replica,
    fleet,
    hold,
    waiting,
    save_weights,
):
    headers = [
        {name: f"1:{number}"} for name in ("X_Min_Weight_Version", "X_Weight_Version") for number in (1, 2, 3)
    ]
    requests = [hold(post(rig, SHORT, **each)) for each in headers]
    await soon(lambda: len(waiting) == 6)
    await replica.swap(save_weights(2))
    await soon(lambda: sum(each.done() for each in requests) == 4)

    assert [each.result()[0] if each.done() else None for each in requests] == [
        200,
        200,
        None,
        409,
        200,
        None,
    ]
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
