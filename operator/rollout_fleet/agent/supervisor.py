"""The loop that brings each engine process to the wanted version and state, or ends it."""

import asyncio
import logging
import time
import uuid
from collections.abc import Callable

import aiohttp
from msgspec.structs import replace

from rollout_fleet.agent.engine import Engine, EngineError, ProbeFailed, ProofFailed
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.staging import Staged
from rollout_fleet.agent.swap import Swap, abort_running, let_decode
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from rollout_fleet.api.weight_sync import InFlightPolicy
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.protocol.replica import Failure, Release

log = logging.getLogger(__name__)

AUDIT_SECONDS = 300
"""So long after one audit has ended, the next begins. Swaps interrupt it, and it goes on between them."""
COMPARE_SECONDS = 120
"""A swap whose comparison takes longer goes on as a reload."""
_POLL_SECONDS = 0.02


class Supervisor:
    def __init__(self, replica: Replica, session: aiohttp.ClientSession, engine_url: str, ranks: int) -> None:
        self._replica = replica
        self._state = replica.state
        self._session = session
        self._engine_url = engine_url
        self._ranks = ranks

    async def run(self) -> None:
        while True:
            engine = await Engine.await_start(self._session, self._engine_url, self._ranks)
            self._give_up(await self._serve(engine))
            while not await engine.end():
                self._replica.engine_stuck = True
            self._replica.engine_stuck = False

    async def _serve(self, engine: Engine) -> EngineError:
        """Runs for as long as this process can be trusted."""
        self._replica.engine = engine
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(engine.watch_health())
                tasks.create_task(self._converge(engine))
        except* EngineError as errors:
            cause = errors.exceptions[0]
        assert isinstance(cause, EngineError)
        return cause

    def _give_up(self, error: EngineError) -> None:
        log.error("Restarting the engine: %s", error)
        release = self._state.swapping
        if release and release.id != self._state.goal.id:
            self._state.failures.setdefault(release.id, Failure("EngineFailed", str(error), local=True))
        self._state.forget_engine(str(error))
        self._replica.engine = None
        self._replica.changed()

    async def _converge(self, engine: Engine) -> None:
        state = self._state
        state.layout, state.engine_holds = await engine.describe()
        audited = time.monotonic()
        while True:
            self._replica.changed()
            audit_due = audited + AUDIT_SECONDS
            await self._replica.changes.until(self._has_work, audit_due - time.monotonic())
            if self._must_follow():
                await self._follow_state(engine)
            elif staged := state.next_to_prepare():
                await self._prepare(engine, staged)
            elif release := state.next_to_swap():
                await self._swap(engine, release)
                if not state.frozen:
                    await let_decode(engine, self._replica.gate)
            elif time.monotonic() >= audit_due and await self._audit(engine):
                audited = time.monotonic()

    def _has_work(self) -> bool:
        return bool(self._must_follow() or self._state.next_to_prepare() or self._state.next_to_swap())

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
        job, self._state.prepared, started = uuid.uuid4().hex, None, time.monotonic()
        while not await engine.prepare(job, staged.digest, staged.path):
            # Each call holds up decoding for a moment, so a long comparison is asked about less often.
            pause = max(_POLL_SECONDS, (time.monotonic() - started) / 20)
            if await self._replica.changes.until(
                lambda: self._must_follow() or wanted() is not staged, pause
            ):
                return False
        return True

    def _must_follow(self) -> bool:
        return self._state.live and self._state.followed != self._state.ordered

    async def _follow_state(self, engine: Engine) -> None:
        """The gate has followed already. This deals with the requests that are past it."""
        ordered = self._state.ordered
        if ordered == (FleetState.PAUSED, PausePolicy.ABORT):
            await abort_running(engine, self._replica.gate)
        await (engine.freeze() if ordered == (FleetState.PAUSED, PausePolicy.KEEP) else engine.resume())
        self._state.followed = ordered

    async def _swap(self, engine: Engine, release: Release) -> None:
        state, gate = self._state, self._replica.gate
        if failure := state.unprovable(release):
            state.failures[release.id] = failure  # it was staged before the engine had started
            return
        # Nothing is known of a new engine's requests or cache.
        policy = release.policy if state.live else InFlightPolicy.RECOMPUTE
        is_full = state.layout is not None and 0 < state.layout.slots <= gate.running
        if policy is InFlightPolicy.KEEP and is_full and self._probe_for(release):
            policy = (
                InFlightPolicy.RECOMPUTE
            )  # which frees the slots, so that the probe need not wait for one
        state.swapping = release
        state.kept_swaps += policy is InFlightPolicy.KEEP
        self._replica.changed()
        with gate.held():
            swap = Swap(engine, gate)
            await swap.pause(release, policy, stop_draining=lambda: state.halted)
            installed = await self._install_or_go_back(swap, release, policy)
            state.proven, state.live = installed, True
            self._replica.changed()
            await self._replica.save()
            await self._follow_state(engine)
        if installed.id == release.id:
            state.last_swap = swap.record(release, state.staged[release.id])
            log.info(
                "Serving version %s after a pause of %.3f s", release.version, state.last_swap.pause_seconds
            )
        state.swapping = None
        self._replica.changed()

    async def _install_or_go_back(self, swap: Swap, release: Release, policy: InFlightPolicy) -> Release:
        """Returns what the engine has proven: `release`, or else what it served before."""
        try:
            return await self._install(swap, release, policy)
        except ProofFailed as error:
            log.error("Version %s failed its proof: %s", release.version, error)
            reason = "ProbeFailed" if isinstance(error, ProbeFailed) else "ProofFailed"
            self._state.failures[release.id] = Failure(reason, str(error))
            previous = self._state.proven
            if not (previous and self._state.live and self._state.is_staged(previous)):
                raise EngineError(f"Version {release.version} failed its proof. {error}") from error
        try:
            return await self._install(swap, previous, InFlightPolicy.RECOMPUTE)
        except ProofFailed as error:
            raise EngineError(f"Going back to version {previous.version} failed. {error}") from error

    def _probe_for(self, release: Release) -> Probe | None:
        """A goal has passed its probe somewhere."""
        return None if release.id == self._state.goal.id else self._state.staged[release.id].probe

    async def _install(self, swap: Swap, release: Release, policy: InFlightPolicy) -> Release:
        staged = self._state.staged[release.id]
        held, self._state.engine_holds = self._state.engine_holds == staged.digest, None
        self._state.prepared = None
        await swap.install(release, staged, policy, held=held)
        self._state.engine_holds = staged.digest
        if probe := self._probe_for(release):
            await swap.probe(probe, self._replica.trial, release.timeout)
        return replace(release, digest=staged.digest)
