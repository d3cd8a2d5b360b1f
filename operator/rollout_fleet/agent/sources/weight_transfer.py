"""Hands the calls of a trainer's direct transfer to the swap that is waiting for them."""

import asyncio
import math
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
from rollout_fleet.runtime.signal import Signal


class NothingSent(ProofFailed):
    """The transfer ended before it touched a parameter."""


@dataclass
class _Step:
    update_info: bytes | None
    """None for the last."""
    probe: Probe | None
    fault: asyncio.Future[str | None] = field(default_factory=asyncio.Future)


class WeightTransferReceiver:
    def __init__(self, changes: Signal) -> None:
        self._changes = changes
        self._step: _Step | None = None
        self._heard_at = 0.0
        self._calls = 0
        self.version: WeightVersion | None = None
        """Of the transfer that the engine is paused for."""

    def keep_waiting(self) -> None:
        self._heard_at = asyncio.get_running_loop().time()

    def abandon(self) -> None:
        """The trainer has gone on to something else, so no more calls will come."""
        self._heard_at = -math.inf
        self._changes.notify()

    async def submit(self, call: direct.Call, update_info: bytes | None) -> None:
        """If the trainer leaves meanwhile, the engine is ended: it may be waiting for a broadcast."""
        if self.version is None or self._step:
            raise BrokenOff("No transfer is waiting for this call. It may have failed before.")
        if call.version and (call.version, call.number) != (self.version, self._calls):
            raise BrokenOff(f"This replica is not waiting for call {call.number} of version {call.version}.")
        self._calls += 1
        self._step = step = _Step(update_info, call.probe)
        self._changes.notify()
        if fault := await step.fault:
            raise BrokenOff(fault)

    async def receive(
        self,
        engine: Engine,
        update: WeightUpdate,
        is_wanted: Callable[[], bool],
        on_write: Callable[[], None],
    ) -> Probe | None:
        """Returns once every rank has been sent the whole model."""
        self.version, self._calls = update.version, 0
        is_touched, fault = False, "The transfer was given up."
        try:
            while True:
                step = await self._next_step(is_wanted)
                if step is None or (step.update_info is None and not is_touched):
                    ending = f"The trainer stopped, or made no call for {direct.IDLE_SECONDS:g} s."
                    raise (EngineError if is_touched else NothingSent)(ending)
                is_touched = True
                on_write()
                await self._carry_out(engine, step, update)
                self._answer(None)
                if step.update_info is None:
                    return step.probe
        except (EngineError, ProofFailed) as error:
            fault = str(error)
            raise
        finally:
            self.version = None
            self._answer(fault)

    async def _next_step(self, is_wanted: Callable[[], bool]) -> _Step | None:
        self.keep_waiting()
        self._changes.notify()
        loop = asyncio.get_running_loop()
        while (
            not self._step
            and is_wanted()
            and (left := self._heard_at + direct.IDLE_SECONDS - loop.time()) > 0
        ):
            await self._changes.until(lambda: self._step or not is_wanted() or self._heard_at < 0, left)
        return self._step

    async def _carry_out(self, engine: Engine, step: _Step, update: WeightUpdate) -> None:
        work = asyncio.create_task(
            require(engine.weight_transfer).finish(update.digest or "", update.timeout)
            if step.update_info is None
            else require(engine.weight_transfer).receive(step.update_info, update.timeout)
        )
        try:
            # Finishing needs nothing more of the trainer.
            endings: list[asyncio.Future[Any]] = [work, step.fault] if step.update_info else [work]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise EngineError("The trainer left in the middle of a transfer.")
            work.result()
        finally:
            work.cancel()

    def _answer(self, fault: str | None) -> None:
        step, self._step = self._step, None
        if step and not step.fault.done():
            step.fault.set_result(fault)
