"""The agent's HTTP routes. Only the probes and the metrics answer without the fleet's token."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollout_fleet.agent.engine.errors import EngineError
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.engine.requests import Generation, Lookup, Reply
from rollout_fleet.agent.proxy.gate import Refused
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.swap import abort_running
from rollout_fleet.protocol import http
from rollout_fleet.protocol import replica as paths
from rollout_fleet.protocol.direct import BROKEN_OFF, BrokenOff
from rollout_fleet.protocol.keys import derive_drain_key
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.runtime.http.feed import serve_statuses
from rollout_fleet.runtime.http.relay import Mixed, relay
from rollout_fleet.runtime.http.server import (
    build_server,
    error_response,
    has_token,
    json_response,
    read_body,
    refusal,
    unauthorized,
)

_PROBE_PATHS = (paths.READY_PATH, paths.ENGINE_LIVE_PATH, paths.AGENT_LIVE_PATH)
_OPEN_PATHS = (*_PROBE_PATHS, http.METRICS_PATH)


def build_guard(token: str) -> Middleware:
    drain_key = derive_drain_key(token)

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_pre_stop = request.path == paths.DRAIN_PATH and has_token(request, drain_key)
        if not (request.path in _OPEN_PATHS or is_pre_stop or has_token(request, token)):
            return unauthorized()
        try:
            return await handler(request)
        except (http.BadRequest, msgspec.DecodeError) as error:
            return error_response(400, "BadRequestError", str(error))
        except Mixed as error:
            return error_response(http.VERSION_GONE, "VersionGone", str(error))
        except BrokenOff as error:
            return error_response(BROKEN_OFF, "TransferFailed", str(error))
        except Refused as error:
            return refusal(error.kind, str(error))
        except (EngineError, aiohttp.ClientError) as error:
            return refusal(http.UNAVAILABLE, f"This replica's engine is not answering: {error}")

    return guard


class AgentRoutes:
    def __init__(self, replica: Replica, token: str) -> None:
        self._replica = replica
        self._token = token
        self._forwarded: set[asyncio.Transport | None] = set()
        """The connections of the requests that the engine has."""

    def build_app(self) -> web.Application:
        app = build_server()
        app.middlewares.append(build_guard(self._token))
        app.add_routes(
            [
                *(web.post(path, self._generate) for path in http.GENERATION_PATHS),
                *(web.route(method, path, self._look_up) for method, path in http.LOOKUP_ROUTES),
                web.get(http.SERVER_INFO_PATH, self._server_info),
                web.post(http.ABORT_PATH, self._abort),
                web.post(http.RESET_CACHE_PATH, self._reset_cache),
                web.put(paths.AGENT_SPEC_PATH, self._take_agent_spec),
                web.get(paths.AGENT_STATUS_PATH, self._report),
                web.post(paths.DRAIN_PATH, self._drain),
                *(web.get(path, self._probe) for path in _PROBE_PATHS),
            ]
        )
        return app

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        received, state, gate = await request.read(), self._replica.state, self._replica.gate
        demand = VersionConstraint.of(request.headers, state.goal.version.epoch)
        is_full = state.layout and 0 < state.layout.slots <= gate.running + gate.waiting
        if is_full and http.IF_FREE_HEADER in request.headers and not state.refusal():
            raise Refused(http.FULL, "This replica has no free slot.")
        async with gate.admit() as salt:
            assert state.decoding_with
            admitted, kept_swaps = state.decoding_with.version, state.kept_swaps
            if not demand.allows(admitted):
                raise Refused(http.UNAVAILABLE, f"This replica serves version {admitted}.")
            generation = Generation(
                path=request.path,
                body=received,
                salt=salt,
                version=admitted,
                is_exact=bool(demand.exact),
                adapter_names=state.agent_spec.model_names,
                is_adapter=lambda version: version in state.adapter_versions,
                has_outlived_swap=lambda: state.kept_swaps != kept_swaps,
            )
            cleared = self._replica.trial.watch()
            return await self._forward(request, self._engine().generate(generation), cleared)

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        state = self._replica.state
        lookup = Lookup(
            method=request.method,
            path=request.path,
            body=await request.read(),
            adapter_names=state.agent_spec.model_names,
            current_adapter_name=state.goal.model_name,
        )
        return await self._forward(request, self._engine().look_up(lookup))

    async def _server_info(self, _: web.Request) -> web.Response:
        return json_response(await self._engine().server_info())

    async def _forward(
        self,
        request: web.Request,
        call: AbstractAsyncContextManager[Reply],
        cleared: Callable[[], Awaitable[None]] | None = None,
    ) -> web.StreamResponse:
        async def screen(part: bytes) -> bytes:
            if cleared:
                await cleared()
            return reply.translate(part)

        self._forwarded.add(connection := request.transport)
        try:
            async with call as reply:
                return await relay(request, reply.response, screen)
        finally:
            self._forwarded.discard(connection)

    async def _abort(self, _: web.Request) -> web.Response:
        self._replica.trial.withhold(False)  # a frozen fleet may be holding answers back
        if self._replica.gate.running:
            await abort_running(self._engine(), self._replica.gate)
        return web.json_response({"status": "aborted"})

    async def _reset_cache(self, _: web.Request) -> web.Response:
        """The new salt is what keeps old KV from being read. The reset frees it if no request holds any."""
        self._replica.gate.renew_salt()
        if self._replica.state.live and not self._replica.state.swapping:
            await self._engine().reset_cache(recompute_running=False)
        return web.json_response({"success": True})

    async def _take_agent_spec(self, request: web.Request) -> web.Response:
        await self._replica.take(await read_body(request, paths.Push))
        return web.Response(status=204)

    async def _report(self, request: web.Request) -> web.StreamResponse:
        return await serve_statuses(request, self._replica.agent_status, self._replica.changes)

    async def _drain(self, _: web.Request) -> web.Response:
        """The engine's preStop hook. vLLM would abort its running requests at SIGTERM."""
        state = self._replica.state
        if state.live or state.asleep:
            state.draining = True
            self._replica.changed()
            await self._replica.changes.until(
                lambda: not self._replica.gate.running or state.frozen or state.asleep
            )
        # A stopped engine neither finishes its requests nor ends them. A gateway moves each one that breaks.
        if self._replica.gate.running:
            for connection in filter(None, self._forwarded):
                connection.close()
        return web.Response(status=204)

    async def _probe(self, request: web.Request) -> web.Response:
        passed = {
            paths.READY_PATH: self._replica.state.in_rotation,
            paths.ENGINE_LIVE_PATH: not self._replica.engine_stuck,
            paths.AGENT_LIVE_PATH: True,
        }[request.path]
        return web.Response(status=200 if passed else 503, text=self._replica.state.activity())

    def _engine(self) -> Engine:
        if self._replica.engine is None:
            raise Refused(http.UNAVAILABLE, "This replica's engine has not started.")
        return self._replica.engine
