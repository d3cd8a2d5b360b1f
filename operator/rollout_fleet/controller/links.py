"""The operator's connections to a fleet's agents."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection, Sequence

import aiohttp
import msgspec
from msgspec.structs import replace

from rollout_fleet.controller.views import PodView, ReplicaView
from rollout_fleet.protocol.feed import follow_reports
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import DIRECTIVE_PATH, Directive, Push, Report
from rollout_fleet.protocol.signal import Signal

_PUSH_SECONDS = 5
_LAZY_SECONDS = 5
"""A directive that would change nothing for its agent waits so long for one that does."""
_FIRST_CONTACT_SECONDS = 3
_TAKEOVER_STEP = 1000
"""A link's first push skips so many sequence numbers, which voids an earlier operator's late pushes."""


class _Link:
    """Follows one agent's reports, and pushes until the agent has the desired directive."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, token: str, wake: Callable[[], None]
    ) -> None:
        self.address = url, token
        self.changes = Signal()
        self.report: Report | None = None
        self._lost: tuple[Report | None, float] = None, time.monotonic()
        self._desired: Directive | None = None
        self._may_wait = False
        self._sent: Push | None = None
        self._unanswered: dict[str | None, Push] = {}
        """For each permit, the last push that carried it, until the agent has that or a later one."""
        self._permitted_at = time.monotonic()
        self.has_taken_over = False
        """Whether the agent has taken a push of this link, so that no earlier one can have an effect."""
        self._tasks = [
            asyncio.create_task(self._follow(session, url, token, wake)),
            asyncio.create_task(self._keep_pushing(session, url, token)),
        ]

    def direct(self, directive: Directive, *, may_wait: bool) -> None:
        if directive.permit not in (None, self._desired and self._desired.permit):
            self._permitted_at = time.monotonic()
        if (directive, may_wait) != (self._desired, self._may_wait):
            self._desired, self._may_wait = directive, may_wait
            self.changes.notify()

    def view(self, crew: Sequence[PodView], unknown_permits: frozenset[str]) -> ReplicaView:
        now = time.monotonic()
        last, lost_at = (None, now) if self.report else self._lost
        report = self.report or last
        pushes = (self._sent, *self._unanswered.values(), report.push if report else None)
        return ReplicaView(
            crew[0],
            self.report,
            tuple(filter(None, (self._desired, *(push.directive for push in pushes if push)))),
            last,
            tuple(crew[1:]),
            silent_seconds=now - lost_at,
            turn_seconds=now - self._permitted_at,
            unknown_permits=unknown_permits,
        )

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _follow(
        self, session: aiohttp.ClientSession, url: str, token: str, wake: Callable[[], None]
    ) -> None:
        async for report in follow_reports(session, url, token):
            before = self.report
            self._lost, self.report = (before, time.monotonic()), report
            if report and report.push:
                self._note_answer(report.push.sequence)
            self.changes.notify()
            if not (before and report) or _bears_on_plans(before, report):
                wake()
            elif not self._may_wait and report.directive.floor != before.directive.floor:
                wake()  # some other agent is silent, so a sync may be waiting for this

    def _note_answer(self, sequence: int) -> None:
        for permit, push in list(self._unanswered.items()):
            if push.sequence <= sequence:
                del self._unanswered[permit]
                self.has_taken_over = True

    async def _keep_pushing(self, session: aiohttp.ClientSession, url: str, token: str) -> None:
        while True:
            await self.changes.until(self._next_push)
            await self.changes.until(lambda: not self._can_wait(), _LAZY_SECONDS)
            if (push := self._next_push()) is None:
                continue
            self._sent = self._unanswered[push.directive.permit] = push
            body = msgspec.json.encode(self._sent)
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_PUSH_SECONDS):
                    async with session.put(url + DIRECTIVE_PATH, data=body, headers=bearer(token)):
                        pass
            await self.changes.until(self._is_acknowledged, _PUSH_SECONDS)

    def _next_push(self) -> Push | None:
        if self.report is None or self._desired is None:
            return None
        held, sent = self.report.push, self._sent
        held_sequence = held.sequence if held else 0
        if sent is None:
            return Push(held_sequence + _TAKEOVER_STEP, self._desired)
        if held and self._is_acknowledged():
            # An agent of another release may drop fields, so its own copy is not held against what was sent.
            in_force = sent if sent.sequence == held.sequence else held
            if in_force.directive == self._desired:
                return None
        return Push(max(held_sequence, sent.sequence) + 1, self._desired)

    def _can_wait(self) -> bool:
        if not (self._may_wait and self.report and self._desired and self._sent):
            return False
        return self._is_acknowledged() and _asks_nothing_new(self.report, self._desired)

    def _is_acknowledged(self) -> bool:
        held = self.report.push if self.report else None
        return self._sent is None or (held is not None and held.sequence >= self._sent.sequence)


def _asks_nothing_new(report: Report, desired: Directive) -> bool:
    """Whether all that is new is a floor that the replica is above, or that its candidate is proven.

    Gateways take the highest floor and epoch that any agent knows, so the peer tree's root hears at once.
    """
    held, target = report.directive, desired.target
    if not (desired.peers and report.serving and report.serving >= desired.floor):
        return False
    if held.candidate and held.candidate.id == target.id and target.id not in report.failures:
        held = replace(held, target=target, candidate=None)
    return replace(held, floor=desired.floor) == desired


def _bears_on_plans(before: Report, report: Report) -> bool:
    """A serving replica's steps along the way show only in messages, which a later pass brings up to date."""
    old, new = before.directive, report.directive
    has_new_orders = (old.state, old.pause_policy, old.asleep) != (new.state, new.pause_policy, new.asleep)
    has_given_up_permit = old.permit not in (None, new.permit, before.proven and before.proven.id)
    if has_new_orders or has_given_up_permit or not report.in_rotation:
        return True
    if report.swapping and report.swapping == new.permit:
        proven = before.proven if report.swapping == new.target.id else report.proven
        report = replace(report, swapping=before.swapping, proven=proven)
    staged = before.staged | report.staged
    return before != replace(
        report, revision=before.revision, push=before.push, activity=before.activity, staged=staged
    )


class AgentLinks:
    def __init__(self, session: aiohttp.ClientSession, wake: Callable[[], None]) -> None:
        self._session = session
        self._wake = wake
        self._links: dict[str, _Link] = {}
        self._unknown_permits: dict[str, frozenset[str]] | None = None
        """By pod uid. It is None before the first look at the fleet."""

    async def observe(
        self, crews: Sequence[Sequence[PodView]], token: str, open_syncs: Collection[str] = ()
    ) -> list[ReplicaView]:
        """Links up with each leader. A ready one gets a moment to answer, so that no plan is made blind.

        Permits are not saved. So an agent that was there before its link, as after a restart of the operator,
        may have one for any sync that was open then, until it has taken a push from the new link.
        """
        pods = [crew[0] for crew in crews]
        urls = {pod.uid: url for pod in pods if (url := pod.agent_url)}
        moved = [uid for uid, link in self._links.items() if link.address != (urls.get(uid), token)]
        for uid in moved:
            self._links.pop(uid).close()
        strangers = urls if self._unknown_permits is None else moved
        unknown = (self._unknown_permits or {}) | dict.fromkeys(strangers, frozenset(open_syncs))
        new = {
            uid: _Link(self._session, url, token, self._wake)
            for uid, url in urls.items()
            if uid not in self._links
        }
        self._links |= new
        await asyncio.gather(*(_first_contact(new[pod.uid]) for pod in pods if pod.ready and pod.uid in new))
        views = [
            self._view(crew, unknown.get(crew[0].uid, frozenset()))
            for crew in sorted(crews, key=lambda crew: crew[0].name)
        ]
        self._unknown_permits = {view.pod.uid: view.unknown_permits for view in views if view.unknown_permits}
        return views

    def _view(self, crew: Sequence[PodView], unknown_permits: frozenset[str]) -> ReplicaView:
        if link := self._links.get(crew[0].uid):
            return link.view(crew, frozenset() if link.has_taken_over else unknown_permits)
        return ReplicaView(crew[0], followers=tuple(crew[1:]), unknown_permits=unknown_permits)

    def direct(self, directives: dict[str, Directive]) -> None:
        """Only the others' floor keeps gateways from a replica that is cut off, so then nothing waits."""
        all_answer = all(link.report for link in self._links.values())
        for uid, link in self._links.items():
            link.direct(directives[uid], may_wait=all_answer)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()


async def _first_contact(link: _Link) -> None:
    await link.changes.until(lambda: link.report, _FIRST_CONTACT_SECONDS)
