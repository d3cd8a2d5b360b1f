"""What a sync costs the operator: the reports that start a pass, and the pushes that it makes."""

import asyncio
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.controller.agents import links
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


def agent_status(agent_spec=None, **fields):
    serving = AgentStatus(push=Push(1, AgentSpec(**agent_spec or {})), proven=BASE_UPDATE, in_rotation=True)
    return replace(serving, **fields)


TO_PROVE, TO_FOLLOW = {"candidate": NEW, "may_swap_to": "new"}, {"target": NEW, "may_swap_to": "new"}
CHANGES = {
    "takes a candidate": (agent_status(), agent_status({"candidate": NEW}, activity="Staging."), False),
    "has staged it": (agent_status(), agent_status(staged={"new": "digest"}), True),
    "cannot stage it": (agent_status(), agent_status(failures={"new": Failure("BadWeights", "")}), True),
    "takes a permit": (agent_status(), agent_status(TO_PROVE), False),
    "gives it up unused": (agent_status(TO_PROVE), agent_status(), True),
    "begins a permitted swap": (agent_status(TO_PROVE), agent_status(TO_PROVE, swapping="new"), False),
    "begins another swap": (agent_status(), agent_status(swapping="base"), True),
    "proves a candidate": (
        agent_status(TO_PROVE, swapping="new"),
        agent_status(TO_PROVE, swapping="new", proven=NEW),
        True,
    ),
    "proves the target": (
        agent_status(TO_FOLLOW, swapping="new"),
        agent_status(TO_FOLLOW, swapping="new", proven=NEW),
        False,
    ),
    "ends its swap": (
        agent_status(TO_FOLLOW, swapping="new", proven=NEW),
        agent_status(TO_FOLLOW, proven=NEW),
        True,
    ),
    "drops old weights": (agent_status(staged={"base": "base"}), agent_status(), False),
    "takes an order to pause": (agent_status(), agent_status({"state": FleetState.PAUSED}), True),
    "leaves rotation": (agent_status(), agent_status(in_rotation=False), True),
    "joins it": (agent_status(in_rotation=False), agent_status(), True),
    "says why it is out": (
        agent_status(in_rotation=False),
        agent_status(in_rotation=False, activity="Draining."),
        True,
    ),
}


@pytest.mark.parametrize(("before", "after", "starts_a_pass"), CHANGES.values(), ids=CHANGES)
def test_only_a_report_that_may_change_a_plan_starts_a_pass(before, after, starts_a_pass):
    assert links._bears_on_plans(before, after) == starts_a_pass


@pytest.mark.parametrize(
    ("fields", "changes", "can_wait"),
    [
        ({}, {}, True),
        ({"staged": {"new": "digest"}}, {}, True),
        ({"failures": {"new": Failure("StagingFailed", "")}}, {}, False),
        ({"in_rotation": False}, {}, False),
        ({}, {"may_swap_to": "new"}, False),
        ({}, {"min_version": NEW.version}, False),
        ({}, {"state": FleetState.PAUSED}, False),
    ],
)
def test_a_replica_may_hear_of_the_proof_together_with_its_permit(fields, changes, can_wait):
    peers = ("http://parent",)
    staging, desired = (
        agent_status({"candidate": NEW, "peers": peers}, **fields),
        AgentSpec(NEW, peers=peers, **changes),
    )

    assert links._asks_nothing_new(staging, desired) == can_wait


@pytest.fixture
async def link(rig, replica, save_weights):
    """To a replica that serves version 1, has a parent in the peer tree, and knows no floor."""
    target = (await replica.swap(save_weights(1))).proven
    link = links._Link(rig.session, replica.server.url, TOKEN, lambda: None)
    link.direct(agent_spec := AgentSpec(target, peers=("http://127.0.0.1:1",)), may_wait=True)
    await soon(lambda: link.agent_status and link.agent_status.agent_spec == agent_spec)
    yield link
    link.close()


async def test_a_floor_that_a_replica_is_above_goes_with_the_next_directive(link, monkeypatch):
    monkeypatch.setattr(links, "_LAZY_SECONDS", 60)
    first = link.agent_status.push
    link.direct(raised := replace(first.agent_spec, min_version=link.agent_status.serving), may_wait=True)
    await asyncio.sleep(0.1)
    link.direct(last := replace(raised, model_names=("a",)), may_wait=True)

    await soon(lambda: link.agent_status.agent_spec == last)
    assert link.agent_status.push.generation == first.generation + 1


@pytest.mark.parametrize(
    ("min_version", "is_root", "lazy_seconds"),
    [(1, False, 0.05), (2, False, 60), (1, True, 60)],
    ids=["in the end", "at once to a replica below it", "at once to the root"],
)
async def test_a_floor_arrives(link, monkeypatch, min_version, is_root, lazy_seconds):
    monkeypatch.setattr(links, "_LAZY_SECONDS", lazy_seconds)
    agent_spec = link.agent_status.agent_spec
    link.direct(agent_spec := replace(agent_spec, peers=() if is_root else agent_spec.peers), may_wait=True)
    await soon(lambda: link.agent_status.agent_spec == agent_spec)

    link.direct(replace(agent_spec, min_version=WeightVersion(1, min_version)), may_wait=True)

    await soon(lambda: link.agent_status.agent_spec.min_version == WeightVersion(1, min_version))


async def test_while_one_agent_is_out_of_reach_the_others_hear_of_the_floor_at_once(
    rig, replica, save_weights, monkeypatch
):
    monkeypatch.setattr(links, "_LAZY_SECONDS", 60)
    target, lost = (await replica.swap(save_weights(1))).proven, await rig.add_replica()
    await lost.server.stop()
    pods = [PodView(name, name) for name in ("kept", "lost")]
    for pod, each in zip(pods, (replica, lost), strict=True):
        vars(pod)["agent_url"] = each.server.url

    with closing(links.AgentLinks(rig.session, lambda: None)) as agents:
        await agents.observe([[pod] for pod in pods], TOKEN)
        for min_version in (BASE_UPDATE.version, target.version):
            agent_spec = AgentSpec(target, min_version=min_version, peers=(lost.server.url,))
            agents.direct({"kept": agent_spec, "lost": agent_spec})
            await replica.until(lambda agent_status, wanted=agent_spec: agent_status.agent_spec == wanted)

    await replica.restart_agent()
    assert (await replica.agent_status()).agent_spec.min_version == target.version


async def test_a_permit_from_an_earlier_operator_counts_until_the_agent_has_taken_a_new_push(rig, replica):
    vars(pod := PodView("policy-0", "uid", ready=True))["agent_url"] = replica.server.url
    late = Push(
        (await replica.agent_status()).push.generation + 2, AgentSpec(candidate=NEW, may_swap_to=NEW.id)
    )

    with closing(links.AgentLinks(rig.session, lambda: None)) as agents:

        async def is_settled():
            (view,) = await agents.observe([[pod]], TOKEN, [NEW.id, "posted later"])
            return not view.may_yet_serve(NEW.id)

        await agents.observe([[pod]], TOKEN, [NEW.id])
        (view,) = await agents.observe([[pod]], TOKEN, [NEW.id, "posted later"])
        assert (view.may_yet_serve(NEW.id), view.may_yet_serve("posted later")) == (True, False)
        agents.direct({"uid": view.agent_status.agent_spec})
        await soon(is_settled)

    await rig.session.put(
        replica.server.url + AGENT_SPEC_PATH, data=msgspec.json.encode(late), headers=bearer(TOKEN)
    )
    assert (await replica.agent_status()).agent_spec.may_swap_to is None


async def test_a_permit_that_was_sent_counts_until_the_agent_reports_a_later_push(link, monkeypatch):
    monkeypatch.setattr(links, "AGENT_SPEC_PATH", "/lost-on-the-way")
    monkeypatch.setattr(links, "_PUSH_SECONDS", 0.05)
    crew, plain = [PodView("policy-0", "uid")], link.agent_status.agent_spec
    for agent_spec in (replace(plain, may_swap_to=NEW.id), plain):
        link.direct(agent_spec, may_wait=False)
        await soon(lambda wanted=agent_spec: link._sent.agent_spec == wanted)
    assert link.view(crew, frozenset()).may_yet_serve(NEW.id)

    monkeypatch.setattr(links, "AGENT_SPEC_PATH", AGENT_SPEC_PATH)
    await soon(lambda: not link.view(crew, frozenset()).may_yet_serve(NEW.id))


async def test_a_new_floor_starts_a_pass_while_another_agent_is_silent(rig, replica, save_weights):
    target, woken = (await replica.swap(save_weights(1))).proven, asyncio.Event()
    with closing(links._Link(rig.session, replica.server.url, TOKEN, woken.set)) as link:
        link.direct(AgentSpec(target), may_wait=False)
        await soon(lambda: link.has_taken_over)
        await asyncio.sleep(0.2)  # the swap's last reports start passes too
        woken.clear()

        link.direct(AgentSpec(target, min_version=target.version), may_wait=False)

        await soon(woken.is_set)
