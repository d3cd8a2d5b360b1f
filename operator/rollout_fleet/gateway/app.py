"""Puts a gateway together."""

from collections.abc import AsyncIterator

from aiohttp import web

from rollout_fleet.api.rollout_replica import GatewayAuth
from rollout_fleet.gateway.direct_routes import DirectRoutes
from rollout_fleet.gateway.pool import Discover, Pool
from rollout_fleet.gateway.routes import GatewayRoutes
from rollout_fleet.gateway.weight_routes import WeightRoutes
from rollout_fleet.protocol.http import MAX_REQUEST_BYTES
from rollout_fleet.protocol.process import essential_task
from rollout_fleet.protocol.relay import open_session


async def build_gateway(discover: Discover, token: str, auth: GatewayAuth, fleet: str) -> web.Application:
    session = open_session()
    pool = Pool(session, token)

    async def run_pool(_: web.Application) -> AsyncIterator[None]:
        async with session, essential_task(pool.run(discover)):
            yield

    app = web.Application(client_max_size=MAX_REQUEST_BYTES)
    GatewayRoutes(pool, session, token, auth, fleet).add_to(app)
    WeightRoutes(pool, session, token).add_to(app)
    DirectRoutes(pool, session, token).add_to(app)
    app.cleanup_ctx.append(run_pool)
    return app
