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

from rollout_fleet.gateway.engine_totals import EngineTotals
from rollout_fleet.gateway.metrics import ReplyCounts
from rollout_fleet.gateway.pool import Member, Pool
from rollout_fleet.protocol import http
from rollout_fleet.protocol.exposition import build_registry, metrics_response, serving_metrics
from rollout_fleet.protocol.recent import Recent
from rollout_fleet.protocol.replica import Report
from rollout_fleet.protocol.vitals import LOAD_PATH, VITALS_PATH, Load, Vitals

_SECONDS_PER_REPLICA = 0.01
"""How long an answer serves. It keeps the share of a gateway's time that they take the same at any size."""
_AGENT_SECONDS = 4
_AT_ONCE = 128
_FIRST_REPORT_SECONDS = 1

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
        self._vitals = Recent(self._take_vitals, self._lifetime)

    def add_to(self, app: web.Application) -> None:
        app[_OWN_METRICS] = self._registry
        app.on_response_prepare.append(self._replies.count)
        app.add_routes([web.get(http.METRICS_PATH, self._metrics), web.get(VITALS_PATH, self._replicas)])

    async def _metrics(self, _: web.Request) -> web.Response:
        totals = await self._totals.get()
        return metrics_response(generate_latest(self._registry), totals)

    async def _replicas(self, _: web.Request) -> web.Response:
        await self._pool.changes.until(self._pool.reachable, _FIRST_REPORT_SECONDS)
        return http.json_response(await self._vitals.get())

    def _lifetime(self) -> float:
        return _SECONDS_PER_REPLICA * len(self._pool.reachable())

    async def _add_up(self) -> bytes:
        totals = EngineTotals()
        await self._ask_all(http.METRICS_PATH, lambda _, page: totals.add(page))
        return totals.render()

    async def _take_vitals(self) -> list[Vitals]:
        loads: dict[Member, Load] = {}

        def note(member: Member, answer: bytes) -> None:
            loads[member] = msgspec.json.decode(answer, type=Load)

        await self._ask_all(LOAD_PATH, note)
        return [
            Vitals(
                name=report.name or str(URL(member.url).host),
                state=describe_state(report),
                version=report.proven.version if report.proven else None,
                slots=report.slots,
                load=loads.get(member),
            )
            for member in self._pool.reachable()
            if (report := member.report)
        ]

    async def _ask_all(self, path: str, take: Callable[[Member, bytes], None]) -> None:
        """An agent that is slow, or of a release without that route, is left out."""
        turns = asyncio.Semaphore(_AT_ONCE)

        async def ask(member: Member) -> None:
            with contextlib.suppress(aiohttp.ClientError, TimeoutError, ValueError):
                async with (
                    turns,
                    asyncio.timeout(_AGENT_SECONDS),
                    self._session.get(member.url + path, headers=self._headers) as reply,
                ):
                    reply.raise_for_status()
                    take(member, await reply.read())

        await asyncio.gather(*map(ask, self._pool.reachable()))


def describe_state(report: Report) -> str:
    directive = report.directive
    if report.swapping:
        return "Swapping"
    if not report.in_rotation:
        if not report.ranks or (report.proven is None and directive.target.id not in report.failures):
            return "Starting"
        is_behind = directive.target.id in report.failures or (
            report.proven is not None and report.proven.version < directive.target.version
        )
        return "Lagging" if is_behind else "OutOfRotation"
    if report.asleep:
        return "Asleep"
    known = {*report.staged, *report.failures, report.proven.id if report.proven else None}
    if any(release and release.id not in known for release in (directive.target, directive.candidate)):
        return "Staging"
    return report.state or "Changing"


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
