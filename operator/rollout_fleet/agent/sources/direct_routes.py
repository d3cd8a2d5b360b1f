"""The routes by which the gateway passes on a trainer's calls for a direct transfer."""

import asyncio

import msgspec
from aiohttp import web

from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.errors import EngineError
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state.machine import GroupChanged
from rollout_fleet.protocol import direct
from rollout_fleet.protocol.direct import BrokenOff
from rollout_fleet.runtime.http.server import json_response, read_body

_HOLD_SECONDS = 1
"""How long a call to start is held while the replica has yet to pause."""


class DirectRoutes:
    """The handlers of those routes. Each route needs the fleet's token."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._receiver = replica.transfer_receiver
        self._first_rank = 0
        """How many of the group's ranks come before this replica's."""

    def add_to(self, app: web.Application) -> None:
        app.router.add_post(direct.JOIN_PATH, self._join)
        app.router.add_post(direct.START_PATH, self._start)
        app.router.add_post(direct.UPDATE_PATH, self._update)
        app.router.add_post(direct.FINISH_PATH, self._finish)
        app.router.add_post(direct.ABANDON_PATH, self._abandon)

    async def _join(self, request: web.Request) -> web.Response:
        join = await read_body(request, direct.Join)
        engine = self._replica.engine
        layout = self._replica.state.engine.layout
        if engine is None or layout is None or self._receiver.version:
            raise BrokenOff("This replica's engine is starting, or is in the middle of a transfer.")
        if not layout.takes_transfers:
            raise BrokenOff("Set spec.engine.weightTransfer on the fleet, as to nccl.")
        self._replica.send(GroupChanged(None))
        self._first_rank = join.first_rank
        # The ranks go on waiting for the trainer even if the caller leaves, so the outcome must be handled.
        if fault := await asyncio.shield(self._join_ranks(engine, join)):
            raise BrokenOff(fault)
        return json_response(direct.Progress(done=True))

    async def _join_ranks(self, engine: Engine, join: direct.Join) -> str | None:
        """Has the engine's ranks join the trainer's group. Returns what went wrong, if anything did."""
        try:
            fault = await require(engine.weight_transfer).join(join.init_info, direct.JOIN_SECONDS)
        except EngineError as error:
            await engine.end()
            return f"The ranks did not reach the trainer, so their engine restarts. {error}"
        if fault is None and self._replica.engine is engine:
            self._replica.send(GroupChanged(join.group))
        return fault

    async def _start(self, request: web.Request) -> web.Response:
        """Answers whether the replica has paused for this version. It is the swap that pauses it."""
        call = await read_body(request, direct.Call)
        changes = self._replica.changes
        is_paused = await changes.until(lambda: self._receiver.version == call.version, _HOLD_SECONDS)
        if is_paused:
            self._receiver.keep_waiting()
        return json_response(direct.Progress(done=is_paused))

    async def _update(self, request: web.Request) -> web.Response:
        call = await read_body(request, direct.Call)
        await self._receiver.submit(call, self._own_part(bytes(call.update_info)))
        return json_response(direct.Progress(done=True))

    async def _finish(self, request: web.Request) -> web.Response:
        await self._receiver.submit(await read_body(request, direct.Call), update_info=None)
        return json_response(direct.Progress(done=True))

    async def _abandon(self, _: web.Request) -> web.Response:
        self._receiver.abandon()
        return json_response(direct.Progress(done=True))

    def _own_part(self, update_info: bytes) -> bytes:
        """Returns the arguments for this replica's ranks. A list has an item for each rank of the group."""
        if not update_info.startswith(b"["):
            return update_info
        items = msgspec.json.decode(update_info, type=list[msgspec.Raw])
        ranks = self._replica.state.engine.ranks
        return msgspec.json.encode(items[self._first_rank : self._first_rank + ranks])
