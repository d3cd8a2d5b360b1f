"""The routes of a direct transfer, as the Python client makes one."""

from aiohttp import web

from rollout_fleet.gateway.transfers import Transfers
from rollout_fleet.protocol import direct
from rollout_fleet.runtime.http.server import json_response, read_body

_PYTHON_CLIENT = "python"
"""The owner of groups joined here, which keeps calls on vLLM's own routes from finding them."""


class DirectRoutes:
    def __init__(self, transfers: Transfers) -> None:
        self._transfers = transfers

    def add_to(self, app: web.Application) -> None:
        app.router.add_get(direct.SIZE_PATH, self._size)
        app.router.add_post(direct.JOIN_PATH, self._join)
        app.add_routes(web.post(path, self._pass_on) for path in direct.CALL_PATHS)

    async def _size(self, _: web.Request) -> web.Response:
        return json_response(direct.Size(await self._transfers.size()))

    async def _join(self, request: web.Request) -> web.Response:
        join = await read_body(request, direct.Join)
        return json_response(await self._transfers.join(join.init_info, _PYTHON_CLIENT))

    async def _pass_on(self, request: web.Request) -> web.Response:
        call = await read_body(request, direct.Call)
        return json_response(direct.Progress(await self._transfers.call(request.path, call)))
