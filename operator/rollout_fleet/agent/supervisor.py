"""The loop that brings each engine process to the wanted version and state, or ends it."""

import asyncio
import logging
from collections.abc import Callable

from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.errors import EngineError
from rollout_fleet.agent.engine.interface import ConnectEngine, Engine
from rollout_fleet.agent.installer import Installer
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.staging.area import Staged
from rollout_fleet.agent.steering import Steering
from rollout_fleet.agent.swap import let_decode
from rollout_fleet.agent.watchdog import watch_progress
from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS
from rollout_fleet.protocol.replica import Failure
from rollout_fleet.runtime import clock, randomness

log = logging.getLogger(__name__)

AUDIT_SECONDS = 300
"""So long after one audit has ended, the next begins. Swaps interrupt it, and it goes on between them."""
COMPARE_SECONDS = 120
"""A swap whose comparison takes longer goes on as a reload."""
_POLL_SECONDS = 0.02


class Supervisor:
    def __init__(self, replica: Replica, connect: ConnectEngine) -> None:
        self._replica = replica
        self._state = replica.state
        self._connect = connect

    async def run(self) -> None:
        while True:
            engine = await self._connect()
            try:
                await self._serve(engine)
            except EngineError as error:
                self._give_up(error)
            while not await engine.end():
                self._replica.engine_stuck = True
            self._replica.engine_stuck = False

    async def _serve(self, engine: Engine) -> None:
        """Runs for as long as this process can be trusted, and then raises EngineError.

        A TaskGroup would lose the agent's cancellation if the engine failed at the same moment.
        """
        self._replica.engine = engine
        loops = (engine.watch_health(), watch_progress(self._replica, engine), self._converge(engine))
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        await next(task for task in tasks if task in ended)

    def _give_up(self, error: EngineError) -> None:
        log.error("Restarting the engine: %s", error)
        self._replica.meter.engine_restarts.inc()
        update = self._state.swapping
        if update and update.id != self._state.goal.id:
            reason = "TransferFailed" if update.group else "EngineFailed"
            self._state.failures.setdefault(update.id, Failure(reason, str(error), local=True))
        self._state.forget_engine(str(error))
        self._replica.engine = None
        self._replica.changed()

    async def _converge(self, engine: Engine) -> None:
        state, steering = self._state, Steering(self._replica, engine)
        info = await engine.describe()
        state.layout, state.ranks, state.engine_holds = info.layout, info.ranks, info.digest
        # Sleeping and waking are safe to repeat, so a restarted agent need not know how far the last came.
        if info.may_be_asleep and WEIGHTS in state.agent_spec.asleep:
            await steering.fall_asleep()
        state.asleep = (WEIGHTS, KV_CACHE) if info.may_be_asleep else ()
        audited = clock.monotonic()
        while True:
            self._replica.changed()
            audit_due = audited + AUDIT_SECONDS
            await self._replica.changes.until(self._has_work, audit_due - clock.monotonic())
            if state.must_wake_weights():
                await steering.wake_weights()
                # Weights that come back from host memory have not been compared since.
                audited -= AUDIT_SECONDS if state.engine_holds else 0
            elif state.must_wake_cache():
                state.live = False  # so the cache wakes in a swap, which puts the version on trial
            elif state.must_follow():
                await steering.follow_state()
            elif state.must_sleep(idle=self._is_idle):
                await steering.fall_asleep()
            elif staged := state.next_to_prepare():
                await self._prepare(engine, staged)
            elif update := state.next_to_swap():
                await Installer(self._replica, engine, steering).swap_to(update)
                if not (state.frozen or state.asleep):
                    await let_decode(engine, self._replica.gate)
            elif clock.monotonic() >= audit_due and await self._audit(engine):
                audited = clock.monotonic()

    def _has_work(self) -> bool:
        return bool(self._has_orders() or self._state.next_to_prepare() or self._state.next_to_swap())

    async def _prepare(self, engine: Engine, staged: Staged) -> None:
        try:
            async with asyncio.timeout(COMPARE_SECONDS):
                if not await self._compare(engine, staged, self._state.next_to_prepare):
                    return
        except TimeoutError:
            log.warning("Gave up comparing the live parameters after %d s", COMPARE_SECONDS)
        self._state.prepared = staged.digest

    async def _audit(self, engine: Engine) -> bool:
        """Returns False if it was interrupted."""
        audited = self._state.next_to_audit
        staged = audited()
        return not staged or await self._compare(
            engine, staged, lambda: None if self._has_work() else audited()
        )

    async def _compare(self, engine: Engine, staged: Staged, wanted: Callable[[], Staged | None]) -> bool:
        """Runs while the engine serves. Returns False if it gave way to a pause, or is not wanted now."""
        job, self._state.prepared, started = randomness.token_hex(16), None, clock.monotonic()
        while not await require(engine.preparer).prepare(job, staged.digest, staged.path):
            # Each call holds up decoding for a moment, so a long comparison is asked about less often.
            pause = max(_POLL_SECONDS, (clock.monotonic() - started) / 20)
            if await self._replica.changes.until(lambda: self._has_orders() or wanted() is not staged, pause):
                return False
        return True

    def _has_orders(self) -> bool:
        state = self._state
        must_wake = state.must_wake_weights() or state.must_wake_cache()
        return must_wake or state.must_follow() or state.must_sleep(idle=self._is_idle)

    @property
    def _is_idle(self) -> bool:
        return not self._replica.gate.running
