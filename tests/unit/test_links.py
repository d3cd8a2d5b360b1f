"""What a sync costs the operator: the reports that start a pass, and the pushes that it makes."""

import asyncio
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.controller import links
from rollout_fleet.controller.views import PodView
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import (
    BASE_RELEASE,
    DIRECTIVE_PATH,
    Directive,
    Failure,
    Push,
    Release,
    Report,
)
from tests.support.rig import TOKEN
from tests.support.waiting import soon

NEW = Release("new", WeightVersion(1, 1), "file:///w/1", "digest")


def report(directive=None, **fields):
    serving = Report(push=Push(1, Directive(**directive or {})), proven=BASE_RELEASE, in_rotation=True)
    return replace(serving, **fields)


TO_PROVE, TO_FOLLOW = {"candidate": NEW, "permit": "new"}, {"target": NEW, "permit": "new"}
CHANGES = {
    "takes a candidate": (report(), report({"candidate": NEW}, activity="Staging."), False),
    "has staged it": (report(), report(staged={"new": "digest"}), True),
    "cannot stage it": (report(), report(failures={"new": Failure("BadWeights", "")}), True),
    "takes a permit": (report(), report(TO_PROVE), False),
    "gives it up unused": (report(TO_PROVE), report(), True),
    "begins a permitted swap": (report(TO_PROVE), report(TO_PROVE, swapping="new"), False),
    "begins another swap": (report(), report(swapping="base"), True),
    "proves a candidate": (
        report(TO_PROVE, swapping="new"),
        report(TO_PROVE, swapping="new", proven=NEW),
        True,
    ),
    "proves the target": (
        report(TO_FOLLOW, swapping="new"),
        report(TO_FOLLOW, swapping="new", proven=NEW),
        False,
    ),
    "ends its swap": (report(TO_FOLLOW, swapping="new", proven=NEW), report(TO_FOLLOW, proven=NEW), True),
    "drops old weights": (report(staged={"base": "base"}), report(), False),
    "takes an order to pause": (report(), report({"state": FleetState.PAUSED}), True),
    "leaves rotation": (report(), report(in_rotation=False), True),
    "joins it": (report(in_rotation=False), report(), True),
    "says why it is out": (report(in_rotation=False), report(in_rotation=False, activity="Draining."), True),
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
        ({}, {"permit": "new"}, False),
        ({}, {"floor": NEW.version}, False),
        ({}, {"state": FleetState.PAUSED}, False),
    ],
)
def test_a_replica_may_hear_of_the_proof_together_with_its_permit(fields, changes, can_wait):
    peers = ("http://parent",)
    staging, desired = (
        report({"candidate": NEW, "peers": peers}, **fields),
        Directive(NEW, peers=peers, **changes),
    )

    assert links._asks_nothing_new(staging, desired) == can_wait


@pytest.fixture
async def link(rig, replica, save_weights):
    """To a replica that serves version 1, has a parent in the peer tree, and knows no floor."""
    target = (await replica.swap(save_weights(1))).proven
    link = links._Link(rig.session, replica.server.url, TOKEN, lambda: None)
    link.direct(directive := Directive(target, peers=("http://127.0.0.1:1",)), may_wait=True)
    await soon(lambda: link.report and link.report.directive == directive)
    yield link
    link.close()


async def test_a_floor_that_a_replica_is_above_goes_with_the_next_directive(link, monkeypatch):
    monkeypatch.setattr(links, "_LAZY_SECONDS", 60)
    first = link.report.push
    link.direct(raised := replace(first.directive, floor=link.report.serving), may_wait=True)
    await asyncio.sleep(0.1)
    link.direct(last := replace(raised, model_names=("a",)), may_wait=True)

    await soon(lambda: link.report.directive == last)
    assert link.report.push.sequence == first.sequence + 1


@pytest.mark.parametrize(
    ("floor", "is_root", "lazy_seconds"),
    [(1, False, 0.05), (2, False, 60), (1, True, 60)],
    ids=["in the end", "at once to a replica below it", "at once to the root"],
)
async def test_a_floor_arrives(link, monkeypatch, floor, is_root, lazy_seconds):
    monkeypatch.setattr(links, "_LAZY_SECONDS", lazy_seconds)
    directive = link.report.directive
    link.direct(directive := replace(directive, peers=() if is_root else directive.peers), may_wait=True)
    await soon(lambda: link.report.directive == directive)

    link.direct(replace(directive, floor=WeightVersion(1, floor)), may_wait=True)

    await soon(lambda: link.report.directive.floor == WeightVersion(1, floor))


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
        for floor in (BASE_RELEASE.version, target.version):
            directive = Directive(target, floor=floor, peers=(lost.server.url,))
            agents.direct({"kept": directive, "lost": directive})
            await replica.until(lambda report, wanted=directive: report.directive == wanted)

    await replica.restart_agent()
    assert (await replica.report()).directive.floor == target.version


async def test_a_permit_from_an_earlier_operator_counts_until_the_agent_has_taken_a_new_push(rig, replica):
    vars(pod := PodView("policy-0", "uid", ready=True))["agent_url"] = replica.server.url
    late = Push((await replica.report()).push.sequence + 2, Directive(candidate=NEW, permit=NEW.id))

    with closing(links.AgentLinks(rig.session, lambda: None)) as agents:

        async def is_settled():
            (view,) = await agents.observe([[pod]], TOKEN, [NEW.id, "posted later"])
            return not view.may_land(NEW.id)

        await agents.observe([[pod]], TOKEN, [NEW.id])
        (view,) = await agents.observe([[pod]], TOKEN, [NEW.id, "posted later"])
        assert (view.may_land(NEW.id), view.may_land("posted later")) == (True, False)
        agents.direct({"uid": view.report.directive})
        await soon(is_settled)

    await rig.session.put(
        replica.server.url + DIRECTIVE_PATH, data=msgspec.json.encode(late), headers=bearer(TOKEN)
    )
    assert (await replica.report()).directive.permit is None


async def test_a_permit_that_was_sent_counts_until_the_agent_reports_a_later_push(link, monkeypatch):
    monkeypatch.setattr(links, "DIRECTIVE_PATH", "/lost-on-the-way")
    monkeypatch.setattr(links, "_PUSH_SECONDS", 0.05)
    crew, plain = [PodView("policy-0", "uid")], link.report.directive
    for directive in (replace(plain, permit=NEW.id), plain):
        link.direct(directive, may_wait=False)
        await soon(lambda wanted=directive: link._sent.directive == wanted)
    assert link.view(crew, frozenset()).may_land(NEW.id)

    monkeypatch.setattr(links, "DIRECTIVE_PATH", DIRECTIVE_PATH)
    await soon(lambda: not link.view(crew, frozenset()).may_land(NEW.id))


async def test_a_new_floor_starts_a_pass_while_another_agent_is_silent(rig, replica, save_weights):
    target, woken = (await replica.swap(save_weights(1))).proven, asyncio.Event()
    with closing(links._Link(rig.session, replica.server.url, TOKEN, woken.set)) as link:
        link.direct(Directive(target), may_wait=False)
        await soon(lambda: link.has_taken_over)
        await asyncio.sleep(0.2)  # the swap's last reports start passes too
        woken.clear()

        link.direct(Directive(target, floor=target.version), may_wait=False)

        await soon(woken.is_set)
