"""The gateway's HTTP routes. Nothing that is not listed here reaches a replica."""

import asyncio
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollout_fleet.api.rollout_replica import FleetState, GatewayAuth
from rollout_fleet.gateway.bridge_client import BridgeRefusal
from rollout_fleet.gateway.dispatch import Dispatcher, Ticket
from rollout_fleet.gateway.generation import Generation, Upstream
from rollout_fleet.gateway.metrics import DemandMetrics
from rollout_fleet.gateway.monitoring_routes import MonitoringRoutes
from rollout_fleet.gateway.order import Order
from rollout_fleet.gateway.pool import HEAR_SECONDS, Member, Pool
from rollout_fleet.gateway.routing import session_key
from rollout_fleet.protocol import direct, http
from rollout_fleet.protocol.demand import Demand
from rollout_fleet.protocol.vitals import VITALS_PATH

_END_SESSION_PATH = "/finish_session"
_CONTROL_PATHS = (http.ABORT_PATH, http.RESET_CACHE_PATH)
_OPEN_PATHS = {
    *http.GENERATION_PATHS,
    *(path for _, path in http.LOOKUP_ROUTES),
    *(http.SLOTS_PATH, http.DTYPES_PATH, http.METRICS_PATH, http.HEALTH_PATH, _END_SESSION_PATH),
    VITALS_PATH,
}
"""Under `auth: Control`, every other route takes the token."""
_CONTROL_TIMEOUT = aiohttp.ClientTimeout(total=150, sock_connect=5)


class GatewayRoutes:
    def __init__(
        self, pool: Pool, session: aiohttp.ClientSession, token: str, auth: GatewayAuth, fleet: str
    ) -> None:
        self._pool = pool
        self._upstream = Upstream(session, http.bearer(token), Dispatcher(pool), fleet)
        self._demand = DemandMetrics(pool, self._upstream.dispatcher, fleet)
        self._monitoring = MonitoringRoutes(pool, session, token, fleet, self._demand)
        self._session = session
        self._token = token
        self._auth = auth
        self._headers = http.bearer(token)

    def add_to(self, app: web.Application) -> None:
        app.middlewares.append(self._guard)
        app.add_routes(
            [
                *(web.post(path, self._generate) for path in http.GENERATION_PATHS),
                *(web.route(method, path, self._look_up) for method, path in http.LOOKUP_ROUTES),
                *(web.post(path, self._broadcast) for path in _CONTROL_PATHS),
                web.get(http.SERVER_INFO_PATH, self._look_up),
                web.post(_END_SESSION_PATH, self._health),  # SkyRL says so, and sessions are forgotten anyway
                web.get(http.SLOTS_PATH, self._slots),
                web.get(http.HEALTH_PATH, self._health),
            ]
        )
        self._monitoring.add_to(app)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_route = request.match_info.http_exception is None
        if is_route and self._needs_token(request.path) and not http.has_token(request, self._token):
            return http.unauthorized()
        try:
            return await handler(request)
        except http.BadRequest as error:
            return http.error_response(400, "BadRequestError", str(error))
        except direct.BrokenOff as error:
            return http.error_response(direct.BROKEN_OFF, "TransferFailed", str(error))
        except BridgeRefusal as error:
            return http.error_response(error.status, "FleetError", str(error))
        except web.HTTPRequestEntityTooLarge:
            message = f"The request is larger than {http.MAX_REQUEST_BYTES // 2**20} MiB."
            return http.error_response(413, "RequestTooLarge", message)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            message = f"The gateway has no route {request.method} {request.path[:200]}."
            return http.error_response(error.status, "NotFoundError", message)

    def _needs_token(self, path: str) -> bool:
        if self._auth is GatewayAuth.ALL:
            return path != http.HEALTH_PATH
        return self._auth is GatewayAuth.CONTROL and path not in _OPEN_PATHS

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        order, headers = Order(request.path, await request.read()), request.headers
        continuation = headers.get(http.CONTINUATION_HEADER, "on").strip().lower()
        if continuation not in ("on", "off"):
            raise http.BadRequest(f"{http.CONTINUATION_HEADER} must be on or off.")
        if http.MIN_VERSION_HEADER in headers or http.EXACT_VERSION_HEADER in headers:
            await self._pool.changes.until(self._pool.reachable, HEAR_SECONDS)  # for the epoch
        session = session_key(headers[http.SESSION_HEADER]) if headers.get(http.SESSION_HEADER) else None
        ticket = Ticket(Demand.of(headers, self._pool.epoch), session, order.slots, len(order.body))
        followed = order if continuation == "on" and order.can_continue() else None
        generation = Generation(request, order.body, followed, self._upstream)
        return await generation.run(ticket)

    async def _look_up(self, request: web.Request) -> web.StreamResponse:
        started = (each for each in self._pool.reachable() if each.report and each.report.ranks)
        if request.method == "GET" and not self._pool.in_rotation() and (member := next(started, None)):
            # A trainer asks these before the transfer that would bring the replicas back into rotation.
            with suppress(aiohttp.ClientError, TimeoutError):
                url = member.url + request.path
                async with self._session.get(url, headers=self._headers, timeout=_CONTROL_TIMEOUT) as reply:
                    return web.Response(
                        status=reply.status, body=await reply.read(), content_type=reply.content_type
                    )
        body = await request.read()
        lookup = Generation(request, body, None, self._upstream)
        return await lookup.run(Ticket(slots=0, nbytes=len(body)))

    async def _broadcast(self, request: web.Request) -> web.Response:
        if request.path == http.ABORT_PATH and b"request_ids" in await request.read():
            message = "The fleet aborts all requests or none. To end one request, close its connection."
            return http.error_response(400, "BadRequestError", message)
        return await self.tell_all(request.path)

    async def tell_all(self, path: str) -> web.Response:
        """Succeeds only if every replica that the gateway can reach has done it."""

        async def tell(member: Member) -> bool:
            try:
                url = member.url + path
                async with self._session.post(
                    url, headers=self._headers, timeout=_CONTROL_TIMEOUT
                ) as response:
                    return response.ok
            except (aiohttp.ClientError, TimeoutError):
                return False

        await self._pool.changes.until(self._pool.reachable, HEAR_SECONDS)
        done = await asyncio.gather(*map(tell, self._pool.reachable()))
        if not all(done):
            return http.refusal(
                http.UNAVAILABLE, f"{done.count(False)} of {len(done)} replicas did not answer."
            )
        return web.json_response({"success": True, "replicas": len(done)})

    async def _slots(self, request: web.Request) -> web.Response:
        if request.query:
            try:
                self._demand.note(msgspec.convert(dict(request.query), http.Withheld, strict=False))
            except msgspec.ValidationError as error:
                raise http.BadRequest(f"The query is not that of a stream: {error}.") from error
        await self._pool.changes.until(self._pool.in_rotation, HEAR_SECONDS)
        members = self._pool.in_rotation()
        paused = any(
            each.report and each.report.directive.state is not FleetState.SERVING for each in members
        )
        return http.json_response(http.Capacity(sum(member.slots for member in members), paused))

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response()
