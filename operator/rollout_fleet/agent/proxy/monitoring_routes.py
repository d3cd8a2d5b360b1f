"""Tells Prometheus and the gateways how this replica is doing, with what its engine says of itself."""

import asyncio
import re
import statistics

import aiohttp
from aiohttp import web
from prometheus_client import generate_latest

from rollout_fleet.agent.engine.vllm.driver import GENERATED_TOKENS
from rollout_fleet.agent.replica import Replica
from rollout_fleet.protocol.http import METRICS_PATH
from rollout_fleet.protocol.stats import LOAD_PATH, Load
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http.exposition import metrics_response
from rollout_fleet.runtime.http.server import json_response
from rollout_fleet.runtime.recent import Recent

ENGINE_SECONDS = 3
"""An engine that is stuck must not hide the agent's own metrics."""
_FRESH_SECONDS = 0.25

# The rest of the engine's page is about its Python process, under the same names as the agent's own.
_VLLM_LINE = re.compile(rb"^(?:# (?:HELP|TYPE) )?vllm:(?!\w+_created[ {]).*\n", re.MULTILINE)
_CACHE_USAGE = re.compile(rb"^vllm:kv_cache_usage_perc[ {].*?(\S+)$", re.MULTILINE)


class MonitoringRoutes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._engine_page = Recent(self._read_engine, lambda: _FRESH_SECONDS)

    def add_to(self, app: web.Application) -> None:
        app.add_routes([web.get(METRICS_PATH, self._metrics), web.get(LOAD_PATH, self._load)])

    async def _metrics(self, _: web.Request) -> web.Response:
        page, _read_at = await self._engine_page.get()
        return metrics_response(generate_latest(self._replica.meter.registry), page)

    async def _load(self, _: web.Request) -> web.Response:
        page, read_at = await self._engine_page.get()
        tokens, usage = (list(map(float, each.findall(page))) for each in (GENERATED_TOKENS, _CACHE_USAGE))
        load = Load(
            running=self._replica.gate.running,
            held=self._replica.gate.waiting,
            clock=read_at,
            tokens=sum(tokens) if tokens else None,
            cache_usage=statistics.fmean(usage) if usage else None,
        )
        return json_response(load)

    async def _read_engine(self) -> tuple[bytes, float]:
        """The engine's `vllm:*` lines, if it answers, and the time."""
        page = b""
        if engine := self._replica.engine:
            try:
                async with asyncio.timeout(ENGINE_SECONDS), engine.request("GET", METRICS_PATH, b"") as reply:
                    page = await reply.read() if reply.ok else b""
            except (aiohttp.ClientError, TimeoutError):
                page = b""
        return b"".join(_VLLM_LINE.findall(page)), clock.monotonic()
