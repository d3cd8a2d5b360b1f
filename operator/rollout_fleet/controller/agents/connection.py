"""The operator's connection to one agent."""

import asyncio
import contextlib
from collections.abc import Callable

import aiohttp
import msgspec
from msgspec.structs import replace

from rollout_fleet.controller.plan.views import PodGroup, ReplicaView
from rollout_fleet.protocol.http import bearer
from rollout_fleet.protocol.replica import AGENT_SPEC_PATH, AgentSpec, AgentStatus, Push
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http.feed import follow_statuses
from rollout_fleet.runtime.signal import Signal

_PUSH_SECONDS = 5
_FIRST_STATUS_SECONDS = 3
_TAKEOVER_STEP = 1000
"""How many generations a connection's first push skips, which voids an earlier operator's late pushes."""


class AgentConnection:
    """Follows one agent's status, and pushes its spec until the status shows that the agent has it."""

    def __init__(
        self, session: aiohttp.ClientSession, url: str, token: str, wake: Callable[[], None]
    ) -> None:
        self.url = url
        self.token = token
        self.status: AgentStatus | None = None
        """The agent's status, or None while it does not answer."""
        self.has_taken_over = False
        """Whether the agent has accepted a push of this connection, so that no earlier one has any effect."""
        self._session = session
        self._wake = wake
        self._changes = Signal()
        self._previous_status: AgentStatus | None = None
        self._status_changed_at = clock.monotonic()
        self._desired: AgentSpec | None = None
        self._sent: Push | None = None
        self._unacknowledged: dict[str | None, Push] = {}
        """The last push with each value of `may_swap_to`, until the agent has that push or a later one."""
        self._turn_began_at = clock.monotonic()
        self._tasks = [asyncio.create_task(self._follow_status()), asyncio.create_task(self._keep_pushing())]

    def push(self, spec: AgentSpec) -> None:
        """Makes `spec` the one that the agent is to have. It is sent in the background."""
        if spec == self._desired:
            return
        earlier_permission = self._desired.may_swap_to if self._desired else None
        if spec.may_swap_to not in (None, earlier_permission):
            self._turn_began_at = clock.monotonic()
        self._desired = spec
        self._changes.notify()

    async def await_first_status(self) -> None:
        """Gives the agent a moment to answer, and returns whether or not it has."""
        await self._changes.until(lambda: self.status, _FIRST_STATUS_SECONDS)

    def view(self, pods: PodGroup, unknown_permissions: frozenset[str]) -> ReplicaView:
        now = clock.monotonic()
        latest = self.status or self._previous_status
        pushes = (self._sent, *self._unacknowledged.values(), latest.push if latest else None)
        specs = [push.agent_spec for push in pushes if push]
        return ReplicaView(
            pod=pods[0],
            followers=pods[1:],
            agent_status=self.status,
            agent_specs=(self._desired, *specs) if self._desired else tuple(specs),
            last_status=None if self.status else latest,
            silent_seconds=0 if self.status else now - self._status_changed_at,
            turn_seconds=now - self._turn_began_at,
            unknown_permissions=frozenset() if self.has_taken_over else unknown_permissions,
        )

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _follow_status(self) -> None:
        async for status in follow_statuses(self._session, self.url, self.token):
            before = self._previous_status = self.status
            self.status = status
            self._status_changed_at = clock.monotonic()
            if status and status.push:
                self._note_acknowledgement(status.push.generation)
            self._changes.notify()
            if before is None or status is None or needs_reconcile(before, status):
                self._wake()

    def _note_acknowledgement(self, generation: int) -> None:
        for permission, push in list(self._unacknowledged.items()):
            if push.generation <= generation:
                del self._unacknowledged[permission]
                self.has_taken_over = True

    async def _keep_pushing(self) -> None:
        while True:
            while (push := self._next_push()) is None:
                await self._changes.until(self._next_push)
            self._sent = self._unacknowledged[push.agent_spec.may_swap_to] = push
            await self._send(push)
            await self._changes.until(self._is_acknowledged, _PUSH_SECONDS)

    async def _send(self, push: Push) -> None:
        """Sends the push once. Only the agent's status tells whether it arrived, so the reply is ignored."""
        url, body = self.url + AGENT_SPEC_PATH, msgspec.json.encode(push)
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(_PUSH_SECONDS):
                async with self._session.put(url, data=body, headers=bearer(self.token)):
                    pass

    def _next_push(self) -> Push | None:
        """Returns the push that is due, or None if the agent has the desired spec or does not answer."""
        if self.status is None or self._desired is None:
            return None
        held, sent = self.status.push, self._sent
        held_generation = held.generation if held else 0
        if sent is None:
            return Push(held_generation + _TAKEOVER_STEP, self._desired)
        if held and self._is_acknowledged():
            # An older agent drops the fields that it does not know, so what was sent counts, not its copy.
            in_force = sent if sent.generation == held.generation else held
            if in_force.agent_spec == self._desired:
                return None
        return Push(max(held_generation, sent.generation) + 1, self._desired)

    def _is_acknowledged(self) -> bool:
        held = self.status.push if self.status else None
        return self._sent is None or (held is not None and held.generation >= self._sent.generation)


def needs_reconcile(before: AgentStatus, after: AgentStatus) -> bool:
    """Whether this change of an agent's status could change a plan.

    A reconcile reads every replica, and each agent's status changes many times in a sync, so a fleet of 1,000
    cannot afford one for every change. The steps that a serving replica takes as it was told to show only in
    messages, and the next reconcile brings those up to date.
    """
    if not after.in_rotation or _has_accepted_what_plans_wait_for(before, after):
        return True
    if after.swapping and after.swapping == after.agent_spec.may_swap_to:
        # The swap was planned. Until it ends, the only news is the proof of a candidate.
        is_candidate = after.swapping != after.agent_spec.target.id
        after = replace(
            after, swapping=before.swapping, proven=after.proven if is_candidate else before.proven
        )
    without_routine_changes = replace(
        after,
        revision=before.revision,
        push=before.push,
        activity=before.activity,
        staged=before.staged | after.staged,  # Newly staged weights are news, and evicted ones are not.
    )
    return without_routine_changes != before


def _has_accepted_what_plans_wait_for(before: AgentStatus, after: AgentStatus) -> bool:
    """Whether the agent has a new desired state or minimum version, or gave up an unused permission."""
    old, new = before.agent_spec, after.agent_spec
    proven_id = before.proven.id if before.proven else None
    return (
        (old.state, old.pause_policy, old.asleep) != (new.state, new.pause_policy, new.asleep)
        or old.min_version != new.min_version
        or old.may_swap_to not in (None, new.may_swap_to, proven_id)
    )
