"""The gateway's HTTP routes. Nothing that is not listed here reaches a replica."""

import asyncio
import errno
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.gateway.compat.adapter_names import AdapterGone, narrow_to_adapter
from rollout_fleet.gateway.continuation.generation import Generation, Upstream
from rollout_fleet.gateway.continuation.request import GenerationRequest
from rollout_fleet.gateway.guards.request_limits import PromptSize, check_request
from rollout_fleet.gateway.guards.slow_callers import SlowCallers
from rollout_fleet.gateway.metrics import DemandMetrics
from rollout_fleet.gateway.monitoring_routes import MonitoringRoutes
from rollout_fleet.gateway.routing.dispatch import Dispatcher
from rollout_fleet.gateway.routing.policy import session_key
from rollout_fleet.gateway.routing.pool import Endpoint, Pool
from rollout_fleet.gateway.routing.waiting import Ticket
from rollout_fleet.protocol import http
from rollout_fleet.protocol.engine import RequestDefaults
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.runtime.http.server import error_response, json_response, refusal

_CONTROL_PATHS = (http.ABORT_PATH, http.RESET_CACHE_PATH)
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=150, sock_connect=5)


class GatewayRoutes:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession, token: str, fleet: str) -> None:
        self._pool = pool
        self._upstream = Upstream(session, http.bearer(token), Dispatcher(pool), fleet)
        self._demand = DemandMetrics(pool, self._upstream.dispatcher, fleet)
        self._monitoring = MonitoringRoutes(pool, session, token, fleet, self._demand)
        self._session = session
        self._headers = http.bearer(token)

    def add_to(self, app: web.Application) -> None:
        app.add_routes(
            [
                *(web.post(path, self._generate) for path in http.GENERATION_PATHS),
                *(web.route(method, path, self._look_up) for method, path in http.LOOKUP_ROUTES),
                *(web.post(path, self._broadcast) for path in _CONTROL_PATHS),
                web.get(http.SERVER_INFO_PATH, self._look_up),
                web.post(http.END_SESSION_PATH, _ok),  # sessions are forgotten anyway
                web.get(http.SLOTS_PATH, self._slots),
                web.get(http.HEALTH_PATH, self._health),
                web.get(http.LIVE_PATH, _ok),
            ]
        )
        self._monitoring.add_to(app)
        SlowCallers().add_to(app)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        body, headers = await request.read(), request.headers
        size, order = check_request(body), GenerationRequest(request.path, body)
        continuation = headers.get(http.CONTINUATION_HEADER, "on").strip().lower()
        if continuation not in ("on", "off"):
            raise http.BadRequest(f"{http.CONTINUATION_HEADER} must be on or off.")
        try:
            demand = await self._find_demand(order, headers)
        except AdapterGone as error:
            return error_response(404, "NotFoundError", str(error))
        session = session_key(headers[http.SESSION_HEADER]) if headers.get(http.SESSION_HEADER) else None
        followed = order if continuation == "on" and order.can_continue() else None
        generation = Generation(request, body, size, followed, self._upstream)
        return await generation.run(Ticket(demand, session, order.slots, len(body)))

    async def _find_demand(self, order: GenerationRequest, headers: Mapping[str, str]) -> VersionConstraint:
        names_version = http.MIN_VERSION_HEADER in headers or http.EXACT_VERSION_HEADER in headers
        if (names_version or order.model) and not self._pool.in_rotation():
            await self._pool.until(self._pool.reachable)  # for the epoch and the names
        demand = VersionConstraint.of(headers, self._pool.epoch)
        if order.model == self._upstream.fleet:
            return demand  # it means the present policy, even if an adapter was once loaded under this name
        return narrow_to_adapter(demand, order, self._pool.agent_spec)

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        started = (each for each in self._pool.reachable() if each.agent_status and each.agent_status.ranks)
        if request.method == "GET" and not self._pool.in_rotation() and (endpoint := next(started, None)):
            # A trainer asks these before the transfer that would bring the replicas back into rotation.
            with suppress(aiohttp.ClientError, TimeoutError):
                url = endpoint.url + request.path
                async with self._session.get(url, headers=self._headers, timeout=_CONTROL_TIMEOUT) as reply:
                    return web.Response(
                        status=reply.status, body=await reply.read(), content_type=reply.content_type
                    )
        body = await request.read()
        lookup = Generation(
            request, body, check_request(body) if body else PromptSize(), None, self._upstream
        )
        return await lookup.run(Ticket(slots=0, nbytes=len(body)))

    async def _broadcast(self, request: web.Request) -> web.Response:
        if request.path == http.ABORT_PATH and b"request_ids" in await request.read():
            message = "The fleet aborts all requests or none. To end one request, close its connection."
            return error_response(400, "BadRequestError", message)
        return await self.tell_all(request.path)

    async def tell_all(self, path: str) -> web.Response:
        """Succeeds only if there is a replica, and every one has done it."""
        await self._pool.until(self._pool.reachable)
        outcomes = await asyncio.gather(*(self._tell(endpoint, path) for endpoint in self._pool.known()))
        done = [each for each in outcomes if each is not None]
        if not done:
            return refusal(http.UNAVAILABLE, "The gateway reaches no replica. See `rollout-fleet status`.")
        if not all(done):
            message = f"{done.count(False)} of {len(done)} replicas did not confirm {path}. Try again."
            return refusal(http.UNAVAILABLE, message)
        return web.json_response({"success": True, "replicas": len(done)})

    async def _tell(self, endpoint: Endpoint, path: str) -> bool | None:
        """Returns whether the replica confirmed, or None for a pod that has no requests and no cache."""
        url = endpoint.url + path
        try:
            async with self._session.post(url, headers=self._headers, timeout=_CONTROL_TIMEOUT) as response:
                is_follower = response.status == 404
                return None if is_follower else response.ok
        except (aiohttp.ClientError, TimeoutError) as error:
            is_closed = isinstance(error, aiohttp.ClientOSError) and error.errno == errno.ECONNREFUSED
            is_starting = is_closed and not endpoint.has_reported
            return None if is_starting else False

    async def _slots(self, request: web.Request) -> web.Response:
        if request.query:
            try:
                self._demand.note(msgspec.convert(dict(request.query), http.Withheld, strict=False))
            except msgspec.ValidationError as error:
                raise http.BadRequest(f"The query is not that of a stream: {error}.") from error
        await self._pool.until(self._pool.in_rotation)
        endpoints = self._pool.in_rotation()
        paused = any(
            each.agent_status and each.agent_status.agent_spec.state is not FleetState.SERVING
            for each in endpoints
        )
        # While the only replica swaps, none is in rotation.
        agent_statuses = (
            each.agent_status for each in endpoints or self._pool.reachable() if each.agent_status
        )
        defaults = next((agent_status.request_defaults for agent_status in agent_statuses), RequestDefaults())
        return json_response(http.Capacity(sum(endpoint.slots for endpoint in endpoints), paused, defaults))

    async def _health(self, _: web.Request) -> web.Response:
        """An engine that cannot load the target counts, since only a trainer's next version can help it."""
        agent_statuses = (endpoint.agent_status for endpoint in self._pool.reachable())
        if any(each and each.ranks and (each.proven or each.failures) for each in agent_statuses):
            return web.Response()
        return refusal(http.UNAVAILABLE, "No engine has started.")


async def _ok(_: web.Request) -> web.Response:
    return web.Response()
