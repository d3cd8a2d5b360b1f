"""The routes that tell how the whole fleet is doing. Each asks every agent, so its answer is shared."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import aiohttp
import msgspec
from aiohttp import web
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.registry import Collector
from yarl import URL

from rollout_fleet.gateway.compat.engine_totals import EngineTotals
from rollout_fleet.gateway.metrics import ReplyCounts
from rollout_fleet.gateway.routing.pool import Endpoint, Pool
from rollout_fleet.protocol import http
from rollout_fleet.protocol.replica import AgentStatus
from rollout_fleet.protocol.stats import LOAD_PATH, REPLICA_STATS_PATH, Load, ReplicaStats
from rollout_fleet.runtime.http.exposition import build_registry, metrics_response, serving_metrics
from rollout_fleet.runtime.http.server import json_response
from rollout_fleet.runtime.recent import Recent

_SECONDS_PER_REPLICA = 0.01
"""How long an answer serves. It keeps the share of a gateway's time that they take the same at any size."""
_AGENT_SECONDS = 4
_AT_ONCE = 128
_FIRST_STATUS_SECONDS = 1

_OWN_METRICS = web.AppKey("own_metrics", CollectorRegistry)


class MonitoringRoutes:
    def __init__(
        self, pool: Pool, session: aiohttp.ClientSession, token: str, fleet: str, demand: Collector
    ) -> None:
        self._pool = pool
        self._session = session
        self._headers = http.bearer(token)
        self._replies = ReplyCounts(fleet)
        self._registry = build_registry()
        self._registry.register(demand)
        self._registry.register(self._replies)
        self._totals = Recent(self._add_up, self._lifetime)
        self._replica_stats = Recent(self._take_replica_stats, self._lifetime)

    def add_to(self, app: web.Application) -> None:
        app[_OWN_METRICS] = self._registry
        app.on_response_prepare.append(self._replies.count)
        app.add_routes(
            [web.get(http.METRICS_PATH, self._metrics), web.get(REPLICA_STATS_PATH, self._replicas)]
        )

    async def _metrics(self, _: web.Request) -> web.Response:
        totals = await self._totals.get()
        return metrics_response(generate_latest(self._registry), totals)

    async def _replicas(self, _: web.Request) -> web.Response:
        await self._pool.changes.until(self._pool.reachable, _FIRST_STATUS_SECONDS)
        return json_response(await self._replica_stats.get())

    def _lifetime(self) -> float:
        return _SECONDS_PER_REPLICA * len(self._pool.reachable())

    async def _add_up(self) -> bytes:
        totals = EngineTotals()
        await self._ask_all(http.METRICS_PATH, lambda _, page: totals.add(page))
        return totals.render()

    async def _take_replica_stats(self) -> list[ReplicaStats]:
        loads: dict[Endpoint, Load] = {}

        def note(endpoint: Endpoint, answer: bytes) -> None:
            loads[endpoint] = msgspec.json.decode(answer, type=Load)

        await self._ask_all(LOAD_PATH, note)
        return [
            ReplicaStats(
                name=agent_status.name or str(URL(endpoint.url).host),
                state=describe_state(agent_status),
                version=agent_status.proven.version if agent_status.proven else None,
                slots=agent_status.slots,
                load=loads.get(endpoint),
            )
            for endpoint in self._pool.reachable()
            if (agent_status := endpoint.agent_status)
        ]

    async def _ask_all(self, path: str, take: Callable[[Endpoint, bytes], None]) -> None:
        """An agent that is slow, or of a release without that route, is left out."""
        turns = asyncio.Semaphore(_AT_ONCE)

        async def ask(endpoint: Endpoint) -> None:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
                async with (
                    turns,
                    asyncio.timeout(_AGENT_SECONDS),
                    self._session.get(endpoint.url + path, headers=self._headers) as reply,
                ):
                    reply.raise_for_status()
                    take(endpoint, await reply.read())

        await asyncio.gather(*map(ask, self._pool.reachable()))


def describe_state(agent_status: AgentStatus) -> str:
    agent_spec = agent_status.agent_spec
    if agent_status.swapping:
        return "Swapping"
    if not agent_status.in_rotation:
        if not agent_status.ranks or (
            agent_status.proven is None and agent_spec.target.id not in agent_status.failures
        ):
            return "Starting"
        is_behind = agent_spec.target.id in agent_status.failures or (
            agent_status.proven is not None and agent_status.proven.version < agent_spec.target.version
        )
        return "Lagging" if is_behind else "OutOfRotation"
    if agent_status.asleep:
        return "Asleep"
    known = {
        *agent_status.staged,
        *agent_status.failures,
        agent_status.proven.id if agent_status.proven else None,
    }
    if any(update and update.id not in known for update in (agent_spec.target, agent_spec.candidate)):
        return "Staging"
    return agent_status.state or "Changing"


async def with_metrics_port(
    building: Awaitable[web.Application], host: str | None, port: int | None
) -> web.Application:
    """For Prometheus, which gets only this gateway's own metrics there, and needs no fleet's token."""

    async def serve_metrics(app: web.Application) -> AsyncIterator[None]:
        async with serving_metrics(app[_OWN_METRICS], host, port):
            yield

    app = await building
    app.cleanup_ctx.append(serve_metrics)
    return app
