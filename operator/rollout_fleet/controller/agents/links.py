"""The operator's connections to a fleet's agents."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence

import aiohttp
import msgspec
from msgspec.structs import replace

from rollout_fleet.controller.plan.views import PodView, ReplicaView
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import AGENT_SPEC_PATH, AgentSpec, AgentStatus, Push
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http.feed import follow_statuses
from rollout_fleet.runtime.signal import Signal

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
        self.agent_status: AgentStatus | None = None
        self._lost: tuple[AgentStatus | None, float] = None, clock.monotonic()
        self._desired: AgentSpec | None = None
        self._may_wait = False
        self._sent: Push | None = None
        self._unanswered: dict[str | None, Push] = {}
        """For each permit, the last push that carried it, until the agent has that or a later one."""
        self._permitted_at = clock.monotonic()
        self.has_taken_over = False
        """Whether the agent has taken a push of this link, so that no earlier one can have an effect."""
        self._tasks = [
            asyncio.create_task(self._follow(session, url, token, wake)),
            asyncio.create_task(self._keep_pushing(session, url, token)),
        ]

    def direct(self, agent_spec: AgentSpec, *, may_wait: bool) -> None:
        if agent_spec.may_swap_to not in (None, self._desired and self._desired.may_swap_to):
            self._permitted_at = clock.monotonic()
        if (agent_spec, may_wait) != (self._desired, self._may_wait):
            self._desired, self._may_wait = agent_spec, may_wait
            self.changes.notify()

    def view(self, crew: Sequence[PodView], unknown_permissions: frozenset[str]) -> ReplicaView:
        now = clock.monotonic()
        last, lost_at = (None, now) if self.agent_status else self._lost
        agent_status = self.agent_status or last
        pushes = (self._sent, *self._unanswered.values(), agent_status.push if agent_status else None)
        return ReplicaView(
            crew[0],
            self.agent_status,
            tuple(filter(None, (self._desired, *(push.agent_spec for push in pushes if push)))),
            last,
            tuple(crew[1:]),
            silent_seconds=now - lost_at,
            turn_seconds=now - self._permitted_at,
            unknown_permissions=unknown_permissions,
        )

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _follow(
        self, session: aiohttp.ClientSession, url: str, token: str, wake: Callable[[], None]
    ) -> None:
        async for agent_status in follow_statuses(session, url, token):
            before = self.agent_status
            self._lost, self.agent_status = (before, clock.monotonic()), agent_status
            if agent_status and agent_status.push:
                self._note_answer(agent_status.push.generation)
            self.changes.notify()
            if not (before and agent_status) or _bears_on_plans(before, agent_status):
                wake()
            elif not self._may_wait and agent_status.agent_spec.min_version != before.agent_spec.min_version:
                wake()  # some other agent is silent, so a sync may be waiting for this

    def _note_answer(self, generation: int) -> None:
        for may_swap_to, push in list(self._unanswered.items()):
            if push.generation <= generation:
                del self._unanswered[may_swap_to]
                self.has_taken_over = True

    async def _keep_pushing(self, session: aiohttp.ClientSession, url: str, token: str) -> None:
        while True:
            await self.changes.until(self._next_push)
            await self.changes.until(lambda: not self._can_wait(), _LAZY_SECONDS)
            if (push := self._next_push()) is None:
                continue
            self._sent = self._unanswered[push.agent_spec.may_swap_to] = push
            body = msgspec.json.encode(self._sent)
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(_PUSH_SECONDS):
                    async with session.put(url + AGENT_SPEC_PATH, data=body, headers=bearer(token)):
                        pass
            await self.changes.until(self._is_acknowledged, _PUSH_SECONDS)

    def _next_push(self) -> Push | None:
        if self.agent_status is None or self._desired is None:
            return None
        held, sent = self.agent_status.push, self._sent
        held_generation = held.generation if held else 0
        if sent is None:
            return Push(held_generation + _TAKEOVER_STEP, self._desired)
        if held and self._is_acknowledged():
            # An agent of another release may drop fields, so its own copy is not held against what was sent.
            in_force = sent if sent.generation == held.generation else held
            if in_force.agent_spec == self._desired:
                return None
        return Push(max(held_generation, sent.generation) + 1, self._desired)

    def _can_wait(self) -> bool:
        if not (self._may_wait and self.agent_status and self._desired and self._sent):
            return False
        return self._is_acknowledged() and _asks_nothing_new(self.agent_status, self._desired)

    def _is_acknowledged(self) -> bool:
        held = self.agent_status.push if self.agent_status else None
        return self._sent is None or (held is not None and held.generation >= self._sent.generation)


def _asks_nothing_new(agent_status: AgentStatus, desired: AgentSpec) -> bool:
    """Whether all that is new is a floor that the replica is above, or that its candidate is proven.

    Gateways take the highest floor and epoch that any agent knows, so the peer tree's root hears at once.
    """
    held, target = agent_status.agent_spec, desired.target
    if not (desired.peers and agent_status.serving and agent_status.serving >= desired.min_version):
        return False
    if held.candidate and held.candidate.id == target.id and target.id not in agent_status.failures:
        held = replace(held, target=target, candidate=None)
    return replace(held, min_version=desired.min_version) == desired


def _bears_on_plans(before: AgentStatus, agent_status: AgentStatus) -> bool:
    """A serving replica's steps along the way show only in messages, which a later pass brings up to date."""
    old, new = before.agent_spec, agent_status.agent_spec
    has_new_orders = (old.state, old.pause_policy, old.asleep) != (new.state, new.pause_policy, new.asleep)
    has_given_up_permit = old.may_swap_to not in (None, new.may_swap_to, before.proven and before.proven.id)
    if has_new_orders or has_given_up_permit or not agent_status.in_rotation:
        return True
    if agent_status.swapping and agent_status.swapping == new.may_swap_to:
        proven = before.proven if agent_status.swapping == new.target.id else agent_status.proven
        agent_status = replace(agent_status, swapping=before.swapping, proven=proven)
    staged = before.staged | agent_status.staged
    return before != replace(
        agent_status, revision=before.revision, push=before.push, activity=before.activity, staged=staged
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
        self._unknown_permits = {
            view.pod.uid: view.unknown_permissions for view in views if view.unknown_permissions
        }
        return views

    def _view(self, crew: Sequence[PodView], unknown_permissions: frozenset[str]) -> ReplicaView:
        if link := self._links.get(crew[0].uid):
            return link.view(crew, frozenset() if link.has_taken_over else unknown_permissions)
        return ReplicaView(crew[0], followers=tuple(crew[1:]), unknown_permissions=unknown_permissions)

    def direct(self, agent_specs: dict[str, AgentSpec]) -> None:
        """Only the others' floor keeps gateways from a replica that is cut off, so then nothing waits."""
        all_answer = all(link.agent_status for link in self._links.values())
        for uid, link in self._links.items():
            link.direct(agent_specs[uid], may_wait=all_answer)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()


async def _first_contact(link: _Link) -> None:
    await link.changes.until(lambda: link.agent_status, _FIRST_CONTACT_SECONDS)
