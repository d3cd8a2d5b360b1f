"""A process that runs many real agents, each with a simulated engine, and the handle that starts it."""

import argparse
import contextlib
import sys
from pathlib import Path
from unittest import mock

import aiohttp
from aiohttp import web

from rollout_fleet.agent.app import build_agent
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.runtime.process import collect_garbage_seldom, serve
from tests.support.processes import ROOT, Process, free_port
from tests.support.rig import Server
from tests.support.simulated_engine import SimulatedEngine
from tests.support.waiting import soon

HEALTH_SECONDS = 60
"""An agent asks its engine twice a second, which two cores cannot do for 1,000 of them."""


class AgentHost:
    def __init__(self, session, log):
        port = free_port()
        self._session, self._url = session, f"http://127.0.0.1:{port}"
        self.process = Process([sys.executable, "-m", __name__, port], log, {"PYTHONPATH": str(ROOT)})

    async def await_start(self):
        async def answers():
            self.process.check()
            with contextlib.suppress(aiohttp.ClientError):
                return await self.weights() == []

        await soon(answers, 60, 0.1)

    async def add_replica(self, address, stage, store, token):
        settings = {"address": address, "stage": str(stage), "store": store, "token": token}
        async with self._session.post(self._url, json=settings, raise_for_status=True):
            pass

    async def weights(self):
        """Returns the fingerprint of what each engine holds."""
        async with self._session.get(self._url) as answer:
            return await answer.json()


def _build_app():
    engines = []

    async def add_replica(request):
        settings = await request.json()
        engines.append(SimulatedEngine())
        engine = await Server().start(engines[-1].build_app(), settings["address"], 8001)
        agent = build_agent(
            engine_url=engine.url,
            ranks=1,
            stage=Path(settings["stage"]),
            store=settings["store"],
            token=settings["token"],
        )
        await Server().start(agent, settings["address"], AGENT_PORT)
        return web.Response()

    async def weights(_):
        return web.json_response([engine.weights for engine in engines])

    app = web.Application()
    app.add_routes([web.post("/", add_replica), web.get("/", weights)])
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("port", type=int)
    collect_garbage_seldom()  # a real agent's heap holds one agent
    with mock.patch("rollout_fleet.agent.engine.vllm.driver._HEALTH_INTERVAL", HEALTH_SECONDS):
        serve(_build_app(), "127.0.0.1", parser.parse_args().port, 0.1)
