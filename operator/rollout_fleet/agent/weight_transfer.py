"""Hands the calls of a trainer's direct transfer to the swap that is waiting for them.

The calls arrive on HTTP routes, but only a swap may write to the engine. So a route submits each call and
waits, while the swap, with the engine paused, carries the calls out one at a time.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.errors import EngineError, ProofFailed
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol import direct
from rollout_fleet.protocol.direct import BrokenOff
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.protocol.replica import WeightUpdate
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.signal import Signal


class NothingSent(ProofFailed):
    """The transfer ended before it touched a parameter, so the engine still holds its last version."""


@dataclass
class _PendingCall:
    """A call that a route has submitted, and whose outcome it is waiting for."""

    update_info: bytes | None
    """vLLM's arguments for an update, or None for the call to finish."""
    probe: Probe | None
    fault: asyncio.Future[str | None] = field(default_factory=asyncio.Future)
    """What went wrong, or None on success. It is cancelled if the trainer disconnects."""

    @property
    def is_finish(self) -> bool:
        return self.update_info is None


class WeightTransferReceiver:
    """The meeting point of the two. The swap calls `receive`, and the routes call the other methods."""

    def __init__(self, changes: Signal) -> None:
        self.version: WeightVersion | None = None
        """The version that the engine is paused for, while a transfer is open."""
        self._changes = changes
        self._pending: _PendingCall | None = None
        self._next_number = 0
        self._deadline = 0.0
        """When the trainer is given up, unless it has called by then."""
        self._is_abandoned = False

    def keep_waiting(self) -> None:
        """Gives the trainer more time for its next call."""
        self._deadline = clock.monotonic() + direct.IDLE_SECONDS
        self._is_abandoned = False

    def abandon(self) -> None:
        """Stops the wait for the next call, since the trainer has gone on to something else."""
        self._is_abandoned = True
        self._changes.notify()

    async def submit(self, call: direct.Call, update_info: bytes | None) -> None:
        """Returns once the swap has carried out the call. Raises BrokenOff if it will not, or has failed."""
        if self.version is None or self._pending:
            raise BrokenOff("No transfer is waiting for this call. It may have failed before.")
        if call.version and (call.version, call.number) != (self.version, self._next_number):
            raise BrokenOff(f"This replica is not waiting for call {call.number} of version {call.version}.")
        self._next_number += 1
        self._pending = pending = _PendingCall(update_info, call.probe)
        self._changes.notify()
        if fault := await pending.fault:
            raise BrokenOff(fault)

    async def receive(
        self,
        engine: Engine,
        update: WeightUpdate,
        is_wanted: Callable[[], bool],
        on_write: Callable[[], None],
    ) -> Probe | None:
        """Carries out the trainer's calls until every rank has the whole model. Returns the trainer's probe.

        It calls `on_write` before each, since the engine then no longer holds its last version.
        """
        self.version = update.version
        self._next_number = 0
        has_written = False
        fault = "The transfer was given up."
        try:
            while True:
                call = await self._next_call(is_wanted)
                if call is None or (call.is_finish and not has_written):
                    message = f"The trainer stopped, or made no call for {direct.IDLE_SECONDS:g} s."
                    raise EngineError(message) if has_written else NothingSent(message)
                has_written = True
                on_write()
                await _carry_out(engine, call, update)
                self._answer(None)
                if call.is_finish:
                    return call.probe
        except (EngineError, ProofFailed) as error:
            fault = str(error)
            raise
        finally:
            self.version = None
            self._answer(fault)

    async def _next_call(self, is_wanted: Callable[[], bool]) -> _PendingCall | None:
        """Returns the next call, or None if the trainer or the operator has given up the transfer."""

        def is_decided() -> bool:
            return self._pending is not None or self._is_abandoned or not is_wanted()

        self.keep_waiting()
        self._changes.notify()  # A call to start may be waiting to see that the engine has paused.
        # The deadline may move during the wait.
        while not is_decided() and (seconds_left := self._deadline - clock.monotonic()) > 0:
            await self._changes.until(is_decided, seconds_left)
        return self._pending

    def _answer(self, fault: str | None) -> None:
        call, self._pending = self._pending, None
        if call and not call.fault.done():
            call.fault.set_result(fault)


async def _carry_out(engine: Engine, call: _PendingCall, update: WeightUpdate) -> None:
    transfer = require(engine.weight_transfer)
    if call.update_info is None:
        await transfer.finish(update.digest or "", update.timeout)
        return
    # If the trainer leaves, the ranks would wait for its broadcast for ever, so the engine must be restarted.
    receiving = asyncio.create_task(transfer.receive(call.update_info, update.timeout))
    try:
        endings: list[asyncio.Future[Any]] = [receiving, call.fault]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not receiving.done():
            raise EngineError("The trainer left in the middle of a transfer.")
        receiving.result()
    finally:
        receiving.cancel()
