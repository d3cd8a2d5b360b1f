"""The connections to agents: which changes of status start a reconcile, and which pushes still count."""

import asyncio
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.controller.agents import connection
from rollout_fleet.controller.agents.connection import AgentConnection, needs_reconcile
from rollout_fleet.controller.agents.connections import AgentConnections
from rollout_fleet.controller.plan.views import PodView
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import (
    AGENT_SPEC_PATH,
    BASE_UPDATE,
    AgentSpec,
    AgentStatus,
    Failure,
    Push,
    WeightUpdate,
)
from tests.support.rig import TOKEN
from tests.support.waiting import soon

NEW = WeightUpdate("new", WeightVersion(1, 1), "file:///w/1", "digest")


def serving(agent_spec=None, **fields):
    status = AgentStatus(push=Push(1, AgentSpec(**agent_spec or {})), proven=BASE_UPDATE, in_rotation=True)
    return replace(status, **fields)


TO_PROVE, TO_FOLLOW = {"candidate": NEW, "may_swap_to": "new"}, {"target": NEW, "may_swap_to": "new"}
CHANGES = {
    "takes a candidate": (serving(), serving({"candidate": NEW}, activity="Staging."), False),
    "has staged it": (serving(), serving(staged={"new": "digest"}), True),
    "cannot stage it": (serving(), serving(failures={"new": Failure("BadWeights", "")}), True),
    "takes a permission": (serving(), serving(TO_PROVE), False),
    "gives it up unused": (serving(TO_PROVE), serving(), True),
    "begins a permitted swap": (serving(TO_PROVE), serving(TO_PROVE, swapping="new"), False),
    "begins another swap": (serving(), serving(swapping="base"), True),
    "proves a candidate": (
        serving(TO_PROVE, swapping="new"),
        serving(TO_PROVE, swapping="new", proven=NEW),
        True,
    ),
    "proves the target": (
        serving(TO_FOLLOW, swapping="new"),
        serving(TO_FOLLOW, swapping="new", proven=NEW),
        False,
    ),
    "ends its swap": (
        serving(TO_FOLLOW, swapping="new", proven=NEW),
        serving(TO_FOLLOW, proven=NEW),
        True,
    ),
    "drops old weights": (serving(staged={"base": "base"}), serving(), False),
    "is told to pause": (serving(), serving({"state": FleetState.PAUSED}), True),
    "takes a minimum version": (serving(), serving({"min_version": NEW.version}), True),
    "leaves rotation": (serving(), serving(in_rotation=False), True),
    "joins it": (serving(in_rotation=False), serving(), True),
    "says why it is out": (
        serving(in_rotation=False),
        serving(in_rotation=False, activity="Draining."),
        True,
    ),
}


@pytest.mark.parametrize(("before", "after", "expected"), CHANGES.values(), ids=CHANGES)
def test_only_a_status_that_may_change_a_plan_starts_a_reconcile(before, after, expected):
    assert needs_reconcile(before, after) == expected


@pytest.mark.virtual_time
async def test_while_one_agent_is_out_of_reach_the_others_get_and_save_the_minimum_version(
    rig, replica, save_weights
):
    target, lost = (await replica.swap(save_weights(1))).proven, await rig.add_replica()
    await lost.server.stop()
    groups = [(PodView("kept", "kept", replica.server.url),), (PodView("lost", "lost", lost.server.url),)]
    spec = AgentSpec(target, min_version=target.version, peers=(lost.server.url,))

    with closing(AgentConnections(rig.session, lambda: None)) as agents:
        await agents.observe(groups, TOKEN)
        agents.push({"kept": spec, "lost": spec})
        await replica.until(lambda status: status.agent_spec == spec)

    await replica.restart_agent()
    assert (await replica.agent_status()).agent_spec.min_version == target.version


@pytest.mark.virtual_time
async def test_an_earlier_operators_permission_counts_until_the_agent_has_taken_a_new_push(rig, replica):
    groups = [(PodView("policy-0", "uid", replica.server.url, ready=True),)]
    generation = (await replica.agent_status()).push.generation
    late = Push(generation + 2, AgentSpec(candidate=NEW, may_swap_to=NEW.id))

    with closing(AgentConnections(rig.session, lambda: None)) as agents:

        async def observe():
            (view,) = await agents.observe(groups, TOKEN, [NEW.id, "posted later"])
            return view

        async def is_settled():
            return not (await observe()).may_yet_serve(NEW.id)

        await agents.observe(groups, TOKEN, [NEW.id])
        view = await observe()
        assert (view.may_yet_serve(NEW.id), view.may_yet_serve("posted later")) == (True, False)
        agents.push({"uid": view.agent_status.agent_spec})
        await soon(is_settled)

    url = replica.server.url + AGENT_SPEC_PATH
    await rig.session.put(url, data=msgspec.json.encode(late), headers=bearer(TOKEN))
    assert (await replica.agent_status()).agent_spec.may_swap_to is None


@pytest.mark.virtual_time
async def test_a_permission_that_was_sent_counts_until_the_agent_shows_a_later_push(
    rig, replica, monkeypatch
):
    def may_yet_serve():
        return agent.view((PodView("policy-0", "uid"),), frozenset()).may_yet_serve(NEW.id)

    with closing(AgentConnection(rig.session, replica.server.url, TOKEN, lambda: None)) as agent:
        with monkeypatch.context() as outage:
            outage.setattr(connection, "AGENT_SPEC_PATH", "/lost-on-the-way")
            for spec in (AgentSpec(may_swap_to=NEW.id), AgentSpec()):
                agent.push(spec)
                await asyncio.sleep(6)  # The connection gives up on a push after 5 s, and sends the next.
            assert may_yet_serve()

        await soon(lambda: not may_yet_serve(), interval=0.5)
