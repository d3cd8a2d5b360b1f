"""Carries out one swap, and goes back if the new version fails its proof."""

import logging

from msgspec.structs import replace

from rollout_fleet.agent.engine import Engine, EngineError, ProbeFailed, ProofFailed
from rollout_fleet.agent.intake import NothingSent
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.steering import Steering
from rollout_fleet.agent.swap import Swap
from rollout_fleet.api.weight_sync import ApplyMethod, InFlightPolicy
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.protocol.replica import Failure, Release

log = logging.getLogger(__name__)

_REASONS: dict[type[ProofFailed], str] = {ProbeFailed: "ProbeFailed", NothingSent: "TransferFailed"}


class _ProbePutOff(ProofFailed):
    """The fleet went back to sleep meanwhile. Staged weights get another try when it wakes."""


class Installer:
    def __init__(self, replica: Replica, engine: Engine, steering: Steering) -> None:
        self._replica = replica
        self._state = replica.state
        self._engine = engine
        self._steering = steering
        self._swap = Swap(engine, replica.gate)
        self._probe: Probe | None = None

    async def swap_to(self, release: Release) -> None:
        state, staged = self._state, self._state.staged[release.id]
        if failure := state.unprovable(release):
            state.failures[release.id] = failure  # it was staged before the engine had started
            return
        self._probe = None if release.id == state.goal.id else staged.probe  # a goal has passed it somewhere
        policy, state.swapping = self._choose_policy(release), release
        state.kept_swaps += policy is InFlightPolicy.KEEP
        self._replica.changed()
        with self._replica.gate.held():
            await self._swap.pause(release, policy, stop_draining=lambda: state.halted)
            installed = await self._install_or_go_back(release, policy)
            await self._replica.save(installed)  # first, so that no restart takes back what was reported
            state.proven, state.live = installed, True
            self._replica.changed()
            await self._steering.follow_state()
        if installed.id == release.id:
            state.last_swap = record = self._swap.record(release, staged)
            self._replica.meter.count_swap(record)
            log.info("Serving version %s after a pause of %.3f s", release.version, record.pause_seconds)
        state.swapping = None
        self._replica.changed()

    def _choose_policy(self, release: Release) -> InFlightPolicy:
        state = self._state
        is_new = state.proven is None or release.id != state.proven.id
        if state.asleep and is_new and release.policy is InFlightPolicy.ABORT:
            return release.policy
        if not state.live or state.asleep:
            return InFlightPolicy.RECOMPUTE  # whatever requests it has, they have no KV and cannot drain
        is_full = state.layout is not None and 0 < state.layout.slots <= self._replica.gate.running
        if release.policy is InFlightPolicy.KEEP and is_full and self._probe:
            return InFlightPolicy.RECOMPUTE  # which frees the slots, so that the probe need not wait for one
        return release.policy

    async def _install_or_go_back(self, release: Release, policy: InFlightPolicy) -> Release:
        """Returns what the engine has proven: `release`, or else what it served before."""
        state = self._state
        previous = state.proven if state.live or state.asleep else None
        try:
            return await self._install(release, policy)
        except ProofFailed as error:
            log.error("Version %s failed its proof: %s", release.version, error)
            if release.group or not isinstance(error, _ProbePutOff):
                state.failures[release.id] = Failure(_REASONS.get(type(error), "ProofFailed"), str(error))
            if previous is None or not state.is_staged(previous) or state.unreceivable(previous):
                raise EngineError(f"Version {release.version} failed its proof. {error}") from error
        self._probe = None
        try:
            return await self._install(previous, InFlightPolicy.RECOMPUTE)
        except ProofFailed as error:
            raise EngineError(f"Going back to version {previous.version} failed. {error}") from error

    async def _install(self, release: Release, policy: InFlightPolicy) -> Release:
        state, staged = self._state, self._state.staged[release.id]
        state.prepared = None
        if state.engine_holds != staged.digest:
            await self._swap.load(self._receive(release) if release.group else self._load(release))
        state.engine_holds = staged.digest
        await self._swap.settle(release, policy)
        if self._probe:
            if state.asleep and state.directive.asleep:
                raise _ProbePutOff("A probe cannot run until the fleet is fully awake.")
            await self._swap.probe(self._probe, self._replica.trial, release.timeout, self._steering.resume)
        return replace(release, digest=staged.digest)

    async def _load(self, release: Release) -> ApplyMethod:
        state, staged = self._state, self._state.staged[release.id]
        state.engine_holds = None
        if not staged.is_adapter:
            return await self._engine.load(staged.digest, staged.path, release.timeout)
        goal = state.goal
        continues_run = release.version > goal.version and release.version.epoch == goal.version.epoch
        return await self._engine.adapt(staged.digest, staged.path, release.timeout, check_base=continues_run)

    async def _receive(self, release: Release) -> ApplyMethod:
        state = self._state

        def is_wanted() -> bool:
            return any(each and each.id == release.id for each in (state.directive.candidate, state.goal))

        def on_write() -> None:
            state.engine_holds = None

        self._probe = await self._replica.intake.receive(self._engine, release, is_wanted, on_write)
        return ApplyMethod.TRANSFER
