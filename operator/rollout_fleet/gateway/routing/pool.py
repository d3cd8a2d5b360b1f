"""The replicas that a gateway knows of, and how busy each one is."""

import asyncio
import logging
import zlib
from collections.abc import Awaitable, Callable, Collection

import aiohttp

from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.protocol.http import backlog_for
from rollout_fleet.protocol.replica import AgentSpec, AgentStatus
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http.feed import follow_statuses
from rollout_fleet.runtime.signal import Signal

log = logging.getLogger(__name__)

Discover = Callable[[], Awaitable[Collection[str] | None]]
"""Returns the agents' URLs, or None if it cannot tell."""

_NEWS_SECONDS = 3
"""How long news of a replica is waited for. A new gateway has none, and another may hear it sooner."""

_DISCOVERY_SECONDS = 1
_ASSUMED_SLOTS = 256
"""For an agent that does not tell."""
_FULL_SECONDS = 0.1
_SHUN_SECONDS = 2


class Endpoint:
    """`running` counts only this gateway's requests. Of the others' it learns when the agent is full."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.key = zlib.crc32(url.encode())
        self.running = 0
        self.has_reported = False
        self._full_until = 0.0
        self.follow(None)

    def follow(self, agent_status: AgentStatus | None) -> None:
        self.agent_status = agent_status
        self.has_reported |= agent_status is not None
        self.slots = (agent_status.slots if agent_status else 0) or _ASSUMED_SLOTS
        self.version = (agent_status.serving if agent_status else None) or BASE_VERSION
        self.is_swapping = bool(agent_status and agent_status.swapping)
        self._shunned_until = 0.0

    @property
    def load(self) -> float:
        return self.running / self.slots

    @property
    def has_free_slot(self) -> bool:
        return self.running < self.slots and not _is_ahead(self._full_until)

    @property
    def has_room(self) -> bool:
        return self.running < self.slots + backlog_for(self.slots)

    @property
    def is_shunned(self) -> bool:
        return _is_ahead(self._shunned_until)

    def found_full(self) -> None:
        self._full_until = clock.monotonic() + _FULL_SECONDS

    def freed_a_slot(self) -> None:
        self._full_until = 0.0

    def failed(self, seen: AgentStatus | None) -> None:
        """It gets no request for a moment, or until it has reported anything newer than `seen`."""
        if self.agent_status is seen:
            self._shunned_until = clock.monotonic() + _SHUN_SECONDS


def _log_rotation(url: str, before: AgentStatus | None, now: AgentStatus | None) -> None:
    was_in, is_in = (bool(agent_status and agent_status.in_rotation) for agent_status in (before, now))
    if was_in != is_in and (agent_status := now if is_in else before):
        change = "is in rotation" if is_in else "left rotation" if now else "stopped answering"
        log.info(
            "The replica at %s %s",
            url,
            change,
            extra={"replica": agent_status.name, "version": agent_status.serving},
        )


def _is_ahead(moment: float) -> bool:
    return moment > 0 and moment > clock.monotonic()


class Pool:
    def __init__(self, session: aiohttp.ClientSession, token: str) -> None:
        self._session = session
        self._token = token
        self._endpoints: dict[str, tuple[Endpoint, asyncio.Task[None]]] = {}
        self._in_rotation: list[Endpoint] | None = None
        self._versions: frozenset[WeightVersion] | None = None
        self._min_version = BASE_VERSION
        self.epoch = 0
        """The latest that any replica knows of."""
        self.agent_spec = AgentSpec()
        """The one with the latest target that any replica has reported."""
        self.changes = Signal()
        self.on_change: Callable[[], None] = lambda: None

    def known(self) -> list[Endpoint]:
        """Every pod that discovery lists, with those that do not answer and the followers of a replica."""
        return [endpoint for endpoint, _ in self._endpoints.values()]

    def reachable(self) -> list[Endpoint]:
        return [endpoint for endpoint, _ in self._endpoints.values() if endpoint.agent_status]

    def in_rotation(self) -> list[Endpoint]:
        """The floor is the highest that any agent knows, so it also holds for one that the operator lost."""
        if self._in_rotation is None:
            serving = (
                endpoint
                for endpoint in self.reachable()
                if endpoint.agent_status and endpoint.agent_status.serving
            )
            self._in_rotation = [endpoint for endpoint in serving if endpoint.version >= self._min_version]
        return self._in_rotation

    def versions(self) -> frozenset[WeightVersion]:
        """The versions that the replicas in rotation serve."""
        if self._versions is None:
            self._versions = frozenset(endpoint.version for endpoint in self.in_rotation())
        return self._versions

    async def until(self, condition: Callable[[], object]) -> bool:
        return await self.changes.until(condition, _NEWS_SECONDS)

    async def run(self, discover: Discover) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                urls = await discover()
                for url in set(urls or ()) - self._endpoints.keys():
                    endpoint = Endpoint(url)
                    self._endpoints[url] = endpoint, tasks.create_task(self._follow(endpoint))
                # An agent that still answers is kept, so that serving outlives a DNS that has gone stale.
                for url, (endpoint, follower) in list(self._endpoints.items()):
                    if urls is not None and url not in urls and endpoint.agent_status is None:
                        follower.cancel()
                        del self._endpoints[url]
                self.on_change()  # a replica that was shunned may be due another try
                await asyncio.sleep(_DISCOVERY_SECONDS)

    async def _follow(self, endpoint: Endpoint) -> None:
        async for agent_status in follow_statuses(self._session, endpoint.url, self._token):
            _log_rotation(endpoint.url, endpoint.agent_status, agent_status)
            endpoint.follow(agent_status)
            self._in_rotation = self._versions = None
            if agent_status:
                self.epoch = max(
                    self.epoch, endpoint.version.epoch, agent_status.agent_spec.target.version.epoch
                )
                self._min_version = max(self._min_version, agent_status.agent_spec.min_version)
                if agent_status.agent_spec.target.version >= self.agent_spec.target.version:
                    self.agent_spec = agent_status.agent_spec
            self.changes.notify()
            self.on_change()
