"""vLLM's routes that pause, resume, sleep and wake an engine, applied to the whole fleet.

The fleet's state lives in its RolloutReplica, so each change goes through the bridge.
"""

from collections.abc import Awaitable, Callable

from aiohttp import web

from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from rollout_fleet.gateway.bridge_client import BridgeClient
from rollout_fleet.gateway.routing.pool import Pool
from rollout_fleet.gateway.transfers import Transfers
from rollout_fleet.protocol import bridge, http
from rollout_fleet.runtime.http.server import json_response, refusal

_POLICIES = {"abort": PausePolicy.ABORT, "wait": PausePolicy.DRAIN, "keep": PausePolicy.KEEP}


class StateRoutes:
    def __init__(
        self,
        pool: Pool,
        client: BridgeClient,
        transfers: Transfers,
        reset_cache: Callable[[], Awaitable[web.Response]],
    ) -> None:
        self._pool = pool
        self._bridge = client
        self._transfers = transfers
        self._reset_cache = reset_cache

    def add_to(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.post("/pause", self._pause),
                web.post("/resume", self._resume),
                web.post("/sleep", self._sleep),
                web.post("/wake_up", self._wake),
                web.get("/is_paused", self._is_paused),
                web.get("/is_sleeping", self._is_sleeping),
                web.get("/weight_info", self._weight_info),
                web.get("/get_world_size", self._world_size),
            ]
        )

    async def _pause(self, request: web.Request) -> web.Response:
        await self._bridge.ask(bridge.Pause(_policy_of(request)), self._bridge.run_of(request))
        if request.query.get("clear_cache", "true").lower() not in ("false", "0"):
            reset = await self._reset_cache()
            if reset.status != 200:
                return reset
        return json_response({"status": "paused"})

    async def _resume(self, request: web.Request) -> web.Response:
        run = self._bridge.run_of(request)
        await self._bridge.check(run)
        await self._transfers.abandon()
        await self._bridge.ask(bridge.Resume(), run)
        return json_response({"status": "resumed"})

    async def _sleep(self, request: web.Request) -> web.Response:
        level = request.query.get("level", "1")
        if level not in ("1", "2"):
            raise http.BadRequest("level must be 1 or 2. For level 0, call /pause.")
        await self._bridge.ask(bridge.Sleep(int(level), _policy_of(request)), self._bridge.run_of(request))
        return json_response({"status": "sleeping", "level": int(level)})

    async def _wake(self, request: web.Request) -> web.Response:
        tags = request.query.getall("tags", None)
        await self._bridge.ask(bridge.Wake(tags), self._bridge.run_of(request))
        return json_response({"status": "sleeping" if tags == ["weights"] else "awake", "tags": tags})

    async def _is_paused(self, _: web.Request) -> web.Response:
        return json_response({"is_paused": await self._is_any(FleetState.PAUSED, FleetState.ASLEEP)})

    async def _is_sleeping(self, _: web.Request) -> web.Response:
        return json_response({"is_sleeping": await self._is_any(FleetState.ASLEEP)})

    async def _is_any(self, *states: FleetState) -> bool:
        """Returns whether any replica has been told to be in one of `states`."""
        started = await self._pool.await_started()
        return any(status.agent_spec.state in states for status in started.values())

    async def _weight_info(self, _: web.Request) -> web.Response:
        """Tells the oldest version that the fleet serves."""
        started = await self._pool.await_started()
        oldest = min((status.serving for status in started.values() if status.serving), default=None)
        if oldest is None:
            return refusal(http.UNAVAILABLE, "No replica is in rotation.")
        return json_response({"weight_version": str(oldest.version), "epoch": oldest.epoch})

    async def _world_size(self, _: web.Request) -> web.Response:
        if not (size := await self._transfers.size()):
            return refusal(http.UNAVAILABLE, "No engine has started.")
        return json_response({"world_size": size})


def _policy_of(request: web.Request) -> PausePolicy:
    mode = request.query.get("mode", "abort")
    if mode not in _POLICIES:
        raise http.BadRequest(f"mode must be one of {', '.join(_POLICIES)}.")
    return _POLICIES[mode]
