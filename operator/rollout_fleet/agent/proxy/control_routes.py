"""The routes for the control plane: the operator's spec, the agent's status, and the kubelet's probes."""

from aiohttp import web

from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state.machine import Phase
from rollout_fleet.agent.state.status import describe_activity
from rollout_fleet.protocol.replica import (
    AGENT_LIVE_PATH,
    AGENT_SPEC_PATH,
    AGENT_STATUS_PATH,
    ENGINE_LIVE_PATH,
    READY_PATH,
    Push,
)
from rollout_fleet.runtime.http.feed import serve_statuses
from rollout_fleet.runtime.http.server import read_body


class ControlRoutes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def add_to(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.put(AGENT_SPEC_PATH, self._put_spec),
                web.get(AGENT_STATUS_PATH, self._get_status),
                web.get(READY_PATH, self._readiness),
                web.get(ENGINE_LIVE_PATH, self._engine_liveness),
                web.get(AGENT_LIVE_PATH, self._agent_liveness),
            ]
        )

    async def _put_spec(self, request: web.Request) -> web.Response:
        await self._replica.accept(await read_body(request, Push))
        return web.Response(status=204)

    async def _get_status(self, request: web.Request) -> web.StreamResponse:
        return await serve_statuses(request, self._replica.agent_status, self._replica.changes)

    async def _readiness(self, _: web.Request) -> web.Response:
        return self._answer_kubelet(passes=self._replica.state.in_rotation)

    async def _engine_liveness(self, _: web.Request) -> web.Response:
        """Fails while the agent is ending the engine, so that the kubelet kills one that will not end."""
        return self._answer_kubelet(passes=self._replica.state.phase is not Phase.RESTARTING)

    async def _agent_liveness(self, _: web.Request) -> web.Response:
        return self._answer_kubelet(passes=True)

    def _answer_kubelet(self, *, passes: bool) -> web.Response:
        return web.Response(status=200 if passes else 503, text=describe_activity(self._replica.state))
