"""The bridge's one route, which a fleet's token opens for that fleet alone."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from http import HTTPStatus

import msgspec
from aiohttp import web

from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.bridge.syncs import OutsideSyncs
from rollout_fleet.client.connection import states
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError, Unavailable
from rollout_fleet.client.runs.outside_run import OutsideRun, Revoked
from rollout_fleet.protocol import bridge, http
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.http.server import (
    build_server,
    error_response,
    has_token,
    json_response,
    refusal,
    unauthorized,
)

MAX_BRIDGE_REQUEST_BYTES = 2**16
_NAME = "[a-z0-9][a-z0-9-]{0,62}"
_MAX_TOKEN_LOOKUPS = 4
"""How many tokens are read at once. Anyone can cause a lookup, and the API server must not pay for that."""


def build_bridge(api_for: Callable[[str, str], FleetApi]) -> web.Application:
    """Returns the bridge's server. `api_for` gives the `FleetApi` for a namespace and a fleet's name."""
    token_lookups = asyncio.Semaphore(_MAX_TOKEN_LOOKUPS)

    async def is_authorized(request: web.Request, api: FleetApi) -> bool:
        try:
            async with token_lookups:
                token = await api.token()
        except Unavailable:
            raise
        except (FleetError, KeyError, ValueError):  # the Secret is missing, forbidden or garbled
            return False
        return bool(token) and has_token(request, token)

    async def handle(request: web.Request) -> web.Response:
        api = api_for(request.match_info["namespace"], request.match_info["name"])
        try:
            if not await is_authorized(request, api):
                return unauthorized()
            wanted = msgspec.json.decode(await request.read(), type=bridge.BridgeRequest)
            run = OutsideRun(api, request.query.get(bridge.RUN_PARAMETER))
            return json_response(await _carry_out(wanted, run, api))
        except Revoked as error:
            return error_response(bridge.REVOKED, "Revoked", str(error))
        except (ValueError, RecursionError) as error:
            return error_response(HTTPStatus.BAD_REQUEST.value, "BadRequestError", str(error))
        except (Unavailable, TimeoutError) as error:
            return refusal(http.UNAVAILABLE, str(error))
        except FleetError as error:
            return error_response(HTTPStatus.CONFLICT.value, type(error).__name__, str(error))

    async def report_health(_: web.Request) -> web.Response:
        return web.Response()

    app = build_server(MAX_BRIDGE_REQUEST_BYTES)
    app.router.add_post(bridge.fleet_path(f"{{namespace:{_NAME}}}", f"{{name:{_NAME}}}"), handle)
    app.router.add_get(http.HEALTH_PATH, report_health)
    return app


async def _carry_out(request: bridge.BridgeRequest, run: OutsideRun, api: FleetApi) -> bridge.Outcome:
    syncs = OutsideSyncs(api, run)
    fleet = await api.read()
    run.check(fleet, changes_weights=_changes_weights(request))
    is_asleep = fleet.spec.state is FleetState.ASLEEP
    is_paused_by_hand = fleet.spec.state is FleetState.PAUSED and fleet.spec.paused_until is None
    match request:
        # As in vLLM, neither of these two wakes an engine. Nor do they touch a pause that a person made.
        case bridge.Pause(policy) if not (is_asleep or is_paused_by_hand):
            await states.pause(api, policy, clock.now() + timedelta(seconds=fleet.spec.gateway.pause_seconds))
        case bridge.Resume() if not is_asleep:
            await syncs.await_all()
            run.check(await api.read(), changes_weights=False)  # that wait may have been long
            if not is_paused_by_hand:
                await states.resume_until_serving(api)
        case bridge.Sleep(level, policy):
            await states.sleep(api, level, policy)
        case bridge.Wake(tags):
            await states.wake(api, tags)
        case bridge.SetDeltaBase(path):
            await syncs.set_delta_base(fleet, path)
        case bridge.ServeFolder():
            return bridge.Outcome(await syncs.serve_folder(request))
        case bridge.OpenTransfer(group):
            return bridge.Outcome(await syncs.open_transfer(group))
        case bridge.AwaitSync():
            return bridge.Outcome(await syncs.await_newest())
    return bridge.Outcome()


def _changes_weights(request: bridge.BridgeRequest) -> bool:
    if isinstance(request, bridge.CheckRun):
        return request.changes_weights
    return not isinstance(request, bridge.Pause | bridge.Resume | bridge.Sleep | bridge.Wake)
