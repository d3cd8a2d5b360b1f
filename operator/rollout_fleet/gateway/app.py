"""Puts a gateway together."""

from collections.abc import AsyncIterator
from functools import partial

from aiohttp import web

from rollout_fleet.api.rollout_replica import GatewayAuth
from rollout_fleet.gateway import network_check
from rollout_fleet.gateway.bridge_client import BridgeClient
from rollout_fleet.gateway.compat.state_routes import StateRoutes
from rollout_fleet.gateway.compat.sync_routes import SyncRoutes
from rollout_fleet.gateway.direct_routes import DirectRoutes
from rollout_fleet.gateway.guards.keys import Guard, answer_errors
from rollout_fleet.gateway.routes import GatewayRoutes
from rollout_fleet.gateway.routing.pool import Discover, Pool
from rollout_fleet.gateway.transfers import Transfers
from rollout_fleet.gateway.weight_routes import WeightRoutes
from rollout_fleet.protocol.http import RESET_CACHE_PATH
from rollout_fleet.runtime.http.server import build_server
from rollout_fleet.runtime.network import open_session
from rollout_fleet.runtime.process import essential_task


async def build_gateway(
    discover: Discover,
    token: str,
    auth: GatewayAuth,
    fleet: str,
    bridge: str | None = None,
    api_key: str | None = None,
) -> web.Application:
    session = open_session()
    pool = Pool(session, token)

    async def run_pool(_: web.Application) -> AsyncIterator[None]:
        async with session, essential_task(pool.run(discover)):
            yield

    app = build_server()
    bridge_client = BridgeClient(session, bridge, token)
    app.middlewares.extend([answer_errors, Guard(auth, fleet, token, api_key, bridge_client).check_key])
    routes, transfers = GatewayRoutes(pool, session, token, fleet), Transfers(pool, session, token)
    routes.add_to(app)
    WeightRoutes(pool, session, token).add_to(app)
    DirectRoutes(transfers).add_to(app)
    StateRoutes(bridge_client, transfers, partial(routes.tell_all, RESET_CACHE_PATH)).add_to(app)
    SyncRoutes(bridge_client, transfers).add_to(app)
    network_check.add_to(app, discover)
    app.cleanup_ctx.append(run_pool)
    return app
