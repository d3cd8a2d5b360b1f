"""The agent's HTTP routes. Only the probes and the metrics answer without the fleet's token."""

import asyncio
from collections.abc import Awaitable, Callable

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from rollout_fleet.agent.engine.vllm.base_model import BaseModelName, with_base_labels
from rollout_fleet.agent.engine.vllm.driver import Engine, EngineError
from rollout_fleet.agent.engine.vllm.labels import (
    has_other_label,
    publish_labels,
    with_context_label,
    with_token_names,
)
from rollout_fleet.agent.engine.vllm.request_body import RequestBody
from rollout_fleet.agent.engine.vllm.server_info import as_one_server, with_model_name
from rollout_fleet.agent.proxy.gate import Refused
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.swap import abort_running
from rollout_fleet.protocol import http
from rollout_fleet.protocol import replica as paths
from rollout_fleet.protocol.direct import BROKEN_OFF, BrokenOff
from rollout_fleet.protocol.engine import WRONG_ENGINE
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
_REFUSED_MEDIA = ("Cannot load local files", "Only base64 data URLs")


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
        self._base_name = BaseModelName()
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
            body = RequestBody(received, state.agent_spec.model_names)
            is_for_base = await self._names_base_model(body)
            if is_for_base and demand.exact and admitted in state.adapter_versions:
                raise http.BadRequest(
                    f"Version {admitted} is an adapter, and {body.model!r} names the model without it. "
                    f"Name the fleet, or remove {http.EXACT_VERSION_HEADER}."
                )

            cleared = self._replica.trial.watch()

            async def screen(answer: bytes) -> bytes:
                await cleared()
                if demand.exact and has_other_label(answer, admitted):
                    raise Mixed(
                        f"The replica moved on from version {admitted} before the answer was complete."
                    )
                if state.kept_swaps != kept_swaps:
                    answer = with_context_label(answer, admitted)
                if is_for_base:
                    answer = with_base_labels(answer, state.adapter_versions)
                if request.path == http.TOKENS_PATH:
                    answer = with_token_names(answer)
                return publish_labels(answer)

            prepared = body.for_generation(request.path, salt, without_adapter=is_for_base)
            return await self._forward(request, prepared, screen)

    async def _names_base_model(self, body: RequestBody) -> bool:
        layout = self._replica.state.layout
        has_lora = layout is not None and layout.max_rank > 0
        return (
            has_lora and body.model is not None and await self._base_name.matches(body.model, self._engine())
        )

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        body, state = await request.read(), self._replica.state
        if body and (names := state.agent_spec.model_names):
            body = RequestBody(body, names).for_lookup()
        adapter = state.goal.model_name if request.path == http.MODELS_PATH else None

        async def screen(answer: bytes) -> bytes:  # no weights have a part in it, so it waits for no trial
            return with_model_name(adapter, answer) if adapter else answer

        return await self._forward(request, body, screen)

    async def _server_info(self, _: web.Request) -> web.Response:
        return json_response({"vllm_config": as_one_server(await self._engine().config())})

    async def _forward(
        self, request: web.Request, body: bytes, screen: Callable[[bytes], Awaitable[bytes]]
    ) -> web.StreamResponse:
        engine = self._engine()
        self._forwarded.add(connection := request.transport)
        try:
            async with engine.request(request.method, request.path, body) as upstream:
                if upstream.status == WRONG_ENGINE or upstream.status >= 500:
                    _check_media_error(http.message_of(await upstream.read()))
                    await engine.check_health()  # if the engine is at fault, another replica gets the request
                return await relay(request, upstream, screen)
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


def _check_media_error(message: str) -> None:
    """vLLM refuses some URLs as if it were at fault itself, and a caller would then try them again."""
    if any(sign in message for sign in _REFUSED_MEDIA):
        raise http.BadRequest(
            "Send media inline, as a data: URL in base64, or from a host in spec.engine.allowedMediaHosts."
        )
