"""The swap: the one sequence by which an engine comes to serve a version.

It is safe to run again from any point, so it also serves for a new engine and for a restarted agent.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager

from rollout_fleet.agent.engine.errors import Diverged, EngineError
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.proxy.gate import Gate
from rollout_fleet.agent.staging.area import Staged
from rollout_fleet.api.weight_sync import ApplyMethod, InFlightPolicy
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.protocol.replica import SwapRecord, WeightUpdate
from rollout_fleet.runtime import clock

DRAIN_SHARE = 1 / 3
"""The part of a sync's timeout for which Drain waits. The rest is for staging and loading."""
RESET_SECONDS = 30
_ABORT_ROUNDS = 10
_PROBE_HEAD_START = 0.1
_DECODE_SECONDS = 30
_LOGITS_POLL_SECONDS = 0.002
_BUSY_HEAD_START = 0.05
"""How long callers' requests get to bring about a step, before the agent sends one of its own."""


class Swap:
    """The caller holds the gate, and resumes the engine when `settle` has returned."""

    def __init__(self, engine: Engine, gate: Gate) -> None:
        self._engine = engine
        self._gate = gate
        self._seconds: dict[str, float] = {}
        self._paused_at = self._pause_seconds = 0.0
        self._method: ApplyMethod | None = None

    async def pause(
        self, update: WeightUpdate, policy: InFlightPolicy, stop_draining: Callable[[], bool]
    ) -> None:
        if policy is InFlightPolicy.DRAIN:
            with self._step("drain"):
                await self._gate.idle(update.timeout * DRAIN_SHARE, unless=stop_draining)
        self._paused_at = clock.monotonic()
        with self._step("pause"):
            await self._engine.pause()
            if policy is InFlightPolicy.ABORT:
                await self._engine.abort_all()

    async def load(self, loading: Awaitable[ApplyMethod]) -> None:
        with self._step("load"):
            self._method = await loading

    async def settle(self, update: WeightUpdate, policy: InFlightPolicy, *, has_encoder: bool) -> None:
        """Once every rank has proven the release."""
        if policy is not InFlightPolicy.KEEP:
            with self._step("reset"):
                await self._reset_cache()
        with self._step("label"):
            self._gate.renew_salt()
            await self._engine.label(update.version)
            if has_encoder:  # no salt is part of this cache's keys, so it goes under Keep too
                await self._engine.reset_encoder_cache()

    def end_pause(self) -> None:
        self._pause_seconds = clock.monotonic() - self._paused_at

    async def probe(self, probe: Probe, timeout: float, resume: Callable[[], Awaitable[None]]) -> None:
        with self._step("probe"):
            answered = asyncio.create_task(self._engine.run_probe(probe, timeout))
            try:
                if self._gate.running:  # it must be in line before they take the slots back
                    await asyncio.wait([answered], timeout=_PROBE_HEAD_START)
                await resume()
                await answered
            finally:
                answered.cancel()

    async def check_logits(self, prompt: Sequence[int], timeout: float) -> None:
        """Raises Diverged unless the first step after the load gives finite logits."""

        async def keep_decoding() -> None:
            await asyncio.sleep(_BUSY_HEAD_START if self._gate.running or self._gate.waiting else 0)
            while True:
                await self._engine.ask_for_a_token(prompt)
                await asyncio.sleep(_BUSY_HEAD_START)

        asking, started = asyncio.create_task(keep_decoding()), clock.monotonic()
        try:
            with self._step("check"):
                while (are_finite := await self._engine.are_logits_finite(timeout)) is None:
                    if (waited := clock.monotonic() - started) > timeout:
                        raise EngineError(f"The engine computed no logits in {timeout:g} s.")
                    await asyncio.sleep(max(_LOGITS_POLL_SECONDS, waited / 20))
        finally:
            asking.cancel()
        if not are_finite:
            raise Diverged(
                "Its weights are finite, but they give logits that are NaN or infinite. "
                "The training has probably diverged, so resume it from an earlier checkpoint."
            )

    async def discard_requests(self) -> None:
        """Pauses the engine after a failed trial. The requests that it had are sent elsewhere."""
        await self._engine.pause()
        await self._engine.abort_all()
        await self._engine.zero_kv_cache()

    def record(self, update: WeightUpdate, staged: Staged) -> SwapRecord:
        steps, pause = {"stage": staged.seconds, **self._seconds}, self._pause_seconds
        return SwapRecord(update.id, staged.store_bytes, steps, pause, self._method, staged.peer_bytes)

    async def _reset_cache(self) -> None:
        give_up = asyncio.get_running_loop().time() + RESET_SECONDS
        while not await self._engine.reset_cache(recompute_running=True):
            if asyncio.get_running_loop().time() >= give_up:
                raise EngineError(f"The engine could not reset its prefix cache in {RESET_SECONDS} s.")
            await asyncio.sleep(0.05)

    @contextmanager
    def _step(self, name: str) -> Iterator[None]:
        started = clock.monotonic()
        yield
        self._seconds[name] = clock.monotonic() - started


async def abort_running(engine: Engine, gate: Gate) -> None:
    """Repeats, since a request that has passed the gate may not have reached the engine yet."""
    with gate.held():
        for _ in range(_ABORT_ROUNDS):
            await engine.abort_all()
            if await gate.idle(0.2):
                return


async def let_decode(engine: Engine, gate: Gate) -> None:
    """Waits for new tokens, so that syncs which come faster than they land cannot starve requests."""
    if not (gate.running or gate.waiting):
        return
    before = (await engine.stats()).tokens_generated
    give_up = asyncio.get_running_loop().time() + _DECODE_SECONDS
    while not await gate.idle(0.05) and asyncio.get_running_loop().time() < give_up:
        if (await engine.stats()).tokens_generated > before:
            return
