"""The routes by which other trainers change weights. Each change becomes a WeightSync.

vLLM has four calls for it: init, start, update and finish. A fleet with `engine.weightTransfer` takes them as
a direct transfer. In any other fleet the update must name a folder, as SkyRL's does. That folder is served
at once, and the start and the finish do nothing.
"""

import asyncio
from typing import Annotated, Any

import msgspec
from aiohttp import web

from rollout_fleet.gateway.bridge_client import BridgeClient
from rollout_fleet.gateway.routing.pool import Pool
from rollout_fleet.gateway.transfers import Transfers
from rollout_fleet.protocol import bridge, direct, http
from rollout_fleet.runtime.http.server import json_response, read_body

_ADAPTER_PATHS = ("/v1/load_lora_adapter", "/load_lora_adapter", "/skyrl/v1/load_lora_adapter")
_UNLOAD_PATHS = ("/v1/unload_lora_adapter", "/shutdown_weight_transfer_engine")
"""These routes do nothing. A replica holds one adapter and one transfer group, and the next replaces it."""

_Path = Annotated[str, msgspec.Meta(min_length=1, max_length=1000)]


class _Init(msgspec.Struct):
    init_info: dict[str, Any]


class _Update(msgspec.Struct):
    update_info: msgspec.Raw = msgspec.Raw()
    weight_dir: _Path | None = None


class _Delta(msgspec.Struct):
    """Where SkyRL has written a delta."""

    target_version: Annotated[int, msgspec.Meta(ge=1, le=2**53)]
    sync_dir: _Path | None = None
    uri: _Path | None = None


class _Adapter(msgspec.Struct):
    lora_name: Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
    lora_path: _Path


class SyncRoutes:
    def __init__(self, pool: Pool, client: BridgeClient, transfers: Transfers) -> None:
        self._pool = pool
        self._bridge = client
        self._transfers = transfers

    def add_to(self, app: web.Application) -> None:
        app.add_routes(
            [
                web.post("/init_weight_transfer_engine", self._init),
                web.post("/start_weight_update", self._start),
                web.post("/update_weights", self._update),
                web.post("/finish_weight_update", self._finish),
                web.post("/fetch_weights", self._fetch),
                *(web.post(path, self._load_adapter) for path in _ADAPTER_PATHS),
                *(web.post(path, _done) for path in _UNLOAD_PATHS),
            ]
        )

    async def _init(self, request: web.Request) -> web.Response:
        info = (await read_body(request, _Init)).init_info
        run = self._bridge.run_of(request)
        if "base_model_path" not in info:
            await self._bridge.check(run, changes_weights=True)
            await self._transfers.join(info, run)
        elif await self._is_direct():
            raise http.BadRequest(
                "SkyRL's deltas travel as files. Remove engine.weightTransfer from the fleet."
            )
        else:
            await self._bridge.ask(bridge.SetDeltaBase(str(info["base_model_path"])[:1000]), run)
        return await _done(request)

    async def _start(self, request: web.Request) -> web.Response:
        if await self._is_direct():
            await self._start_transfer(self._bridge.run_of(request))
        return await _done(request)

    async def _start_transfer(self, run: str | None) -> None:
        """Creates the transfer's WeightSync, and returns once every replica has paused for it."""
        await self._bridge.check(run, changes_weights=True)
        await self._transfers.abandon()
        group = await self._transfers.present_group(run)
        opened = await self._bridge.ask(bridge.OpenTransfer(group), run)
        sync_ended = asyncio.create_task(self._bridge.ask(bridge.AwaitSync(), run))
        try:
            while not await self._transfers.call(direct.START_PATH, direct.Call(group, opened.version)):
                if sync_ended.done():
                    sync_ended.result()  # raises the cause, if the sync has failed
                    raise direct.BrokenOff("Another version overtook this one before it was sent.")
        finally:
            sync_ended.cancel()

    async def _update(self, request: web.Request) -> web.Response:
        update = await read_body(request, _Update)
        if update.weight_dir:
            return await self._serve(request, bridge.ServeFolder(update.weight_dir))
        if not update.update_info:
            raise http.BadRequest("Give update_info, or weight_dir.")
        if await self._is_direct():
            group = await self._transfers.present_group(self._bridge.run_of(request))
            await self._transfers.call(direct.UPDATE_PATH, direct.Call(group, update_info=update.update_info))
            return await _done(request)
        try:
            delta = msgspec.json.decode(update.update_info, type=_Delta)
        except (ValueError, RecursionError) as error:
            advice = "For a direct transfer, set engine.weightTransfer on the fleet."
            raise http.BadRequest(f"update_info names no SkyRL delta: {error}. {advice}") from error
        return await self._serve(request, _folder_of(delta, may_be_served=True))

    async def _finish(self, request: web.Request) -> web.Response:
        if not await self._is_direct():
            return await _done(request)
        run = self._bridge.run_of(request)
        await self._bridge.check(run, changes_weights=True)
        group = await self._transfers.present_group(run)
        await self._transfers.call(direct.FINISH_PATH, direct.Call(group))
        return await self._serve(request, bridge.AwaitSync())

    async def _fetch(self, request: web.Request) -> web.Response:
        return await self._serve(request, _folder_of(await read_body(request, _Delta), may_be_served=False))

    async def _load_adapter(self, request: web.Request) -> web.Response:
        adapter = await read_body(request, _Adapter)
        return await self._serve(request, bridge.ServeFolder(adapter.lora_path, model_name=adapter.lora_name))

    async def _serve(self, request: web.Request, change: bridge.BridgeRequest) -> web.Response:
        """Has the bridge make a change, and answers with the version once the fleet serves it."""
        version = (await self._bridge.ask(change, self._bridge.run_of(request))).version
        assert version
        return json_response({"status": "ok", "weight_version": str(version.version), "epoch": version.epoch})

    async def _is_direct(self) -> bool:
        """Returns whether the fleet's engines take direct transfers."""
        started = await self._pool.await_started()
        if not started:
            raise direct.BrokenOff("No engine has started, or all have had to restart.")
        return any(status.takes_transfers for status in started.values())


def _folder_of(delta: _Delta, *, may_be_served: bool) -> bridge.ServeFolder:
    if delta.uri:
        path = delta.uri
    elif delta.sync_dir:
        path = f"{delta.sync_dir.rstrip('/')}/delta-{delta.target_version:08d}"
    else:
        raise http.BadRequest("Give the delta's uri, or its sync_dir.")
    return bridge.ServeFolder(path, delta.target_version, may_be_served=may_be_served)


async def _done(_: web.Request) -> web.Response:
    return json_response({"status": "ok"})
