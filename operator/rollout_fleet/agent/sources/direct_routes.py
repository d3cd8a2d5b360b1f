"""The routes by which a trainer's direct transfer reaches this replica. All need the fleet's token."""

import asyncio

import msgspec
from aiohttp import web

from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.errors import EngineError
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state import GroupChanged
from rollout_fleet.protocol import direct
from rollout_fleet.protocol.direct import BrokenOff
from rollout_fleet.runtime.http.server import json_response, read_body

_HOLD_SECONDS = 1


class DirectRoutes:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._first_rank = 0

    def add_to(self, app: web.Application) -> None:
        app.router.add_post(direct.JOIN_PATH, self._join)
        app.router.add_post(direct.START_PATH, self._start)
        app.router.add_post(direct.UPDATE_PATH, self._pass_on)
        app.router.add_post(direct.FINISH_PATH, self._pass_on)
        app.router.add_post(direct.ABANDON_PATH, self._abandon)

    async def _join(self, request: web.Request) -> web.Response:
        join = await read_body(request, direct.Join)
        engine, layout = self._replica.engine, self._replica.state.engine.layout
        if engine is None or layout is None or self._replica.transfer_receiver.version:
            raise BrokenOff("This replica's engine is starting, or is in the middle of a transfer.")
        if not layout.takes_transfers:
            raise BrokenOff("Set spec.engine.weightTransfer on the fleet, as to nccl.")
        self._replica.send(GroupChanged(None))
        self._first_rank = join.first_rank
        # The ranks go on waiting for the trainer whether or not anyone waits for them.
        if fault := await asyncio.shield(self._await_ranks(engine, join)):
            raise BrokenOff(fault)
        return json_response(direct.Progress(done=True))

    async def _await_ranks(self, engine: Engine, join: direct.Join) -> str | None:
        try:
            fault = await require(engine.weight_transfer).join(join.init_info, direct.JOIN_SECONDS)
        except EngineError as error:
            await engine.end()
            return f"The ranks did not reach the trainer, so their engine restarts. {error}"
        if fault is None and self._replica.engine is engine:
            self._replica.send(GroupChanged(join.group))
        return fault

    async def _start(self, request: web.Request) -> web.Response:
        call, transfer_receiver = await read_body(request, direct.Call), self._replica.transfer_receiver
        if is_paused := await self._replica.changes.until(
            lambda: transfer_receiver.version == call.version, _HOLD_SECONDS
        ):
            transfer_receiver.keep_waiting()
        return json_response(direct.Progress(done=is_paused))

    async def _pass_on(self, request: web.Request) -> web.Response:
        call = await read_body(request, direct.Call)
        update_info = self._own_part(bytes(call.update_info)) if request.path == direct.UPDATE_PATH else None
        await self._replica.transfer_receiver.submit(call, update_info)
        return json_response(direct.Progress(done=True))

    async def _abandon(self, _: web.Request) -> web.Response:
        self._replica.transfer_receiver.abandon()
        return json_response(direct.Progress(done=True))

    def _own_part(self, update_info: bytes) -> bytes:
        """A list has an item for each rank of the whole group."""
        if not update_info.startswith(b"["):
            return update_info
        items = msgspec.json.decode(update_info, type=list[msgspec.Raw])
        ranks = self._replica.state.engine.ranks
        return msgspec.json.encode(items[self._first_rank : self._first_rank + ranks])
