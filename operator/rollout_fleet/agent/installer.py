"""Carries out one swap, and goes back if the new version fails its proof or its trial."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

from msgspec.structs import replace

from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.errors import Diverged, EngineError, ProbeFailed, ProofFailed
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.sources.weight_transfer import NothingSent
from rollout_fleet.agent.steering import Steering
from rollout_fleet.agent.swap import Swap
from rollout_fleet.api.weight_sync import ApplyMethod, InFlightPolicy
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.protocol.replica import Failure, WeightUpdate

log = logging.getLogger(__name__)


class _ProbePutOff(ProofFailed):
    """The fleet went back to sleep meanwhile. Staged weights get another try when it wakes."""


class _NotSaved(ProofFailed):
    """A restarted agent would not know of the version, and would go back to the one before."""


_REASONS: dict[type[ProofFailed], str] = {
    ProbeFailed: "ProbeFailed",
    Diverged: "Diverged",
    NothingSent: "TransferFailed",
    _NotSaved: "StateNotSaved",
}


class Installer:
    def __init__(self, replica: Replica, engine: Engine, steering: Steering) -> None:
        self._replica = replica
        self._state = replica.state
        self._engine = engine
        self._steering = steering
        self._swap = Swap(engine, replica.gate)
        self._probe: Probe | None = None
        self._has_decoded = False
        """Whether the engine has run on the new weights."""

    async def swap_to(self, update: WeightUpdate) -> None:
        state, staged = self._state, self._state.staged[update.id]
        if failure := state.unprovable(update):
            state.failures[update.id] = failure  # it was staged before the engine had started
            return
        self._probe = None if update.id == state.goal.id else staged.probe  # a goal has passed it somewhere
        previous = state.proven if state.live or state.asleep else None
        policy, state.swapping = self._choose_policy(update), update
        state.kept_swaps += policy is InFlightPolicy.KEEP
        self._replica.changed()
        try:
            await self._try(update, policy)
        except ProofFailed as error:
            with self._replica.gate.held():
                await self._go_back(update, previous, error)
        else:
            state.last_swap = record = self._swap.record(update, staged)
            self._replica.meter.count_swap(record)
            log.info("Serving version %s after a pause of %.3f s", update.version, record.pause_seconds)
        state.swapping = None
        self._replica.changed()
        self._replica.flush_soon()

    def _choose_policy(self, update: WeightUpdate) -> InFlightPolicy:
        state = self._state
        is_new = state.proven is None or update.id != state.proven.id
        if state.asleep and is_new and update.policy is InFlightPolicy.ABORT:
            return update.policy
        if not state.live or state.asleep:
            return InFlightPolicy.RECOMPUTE  # whatever requests it has, they have no KV and cannot drain
        is_full = state.layout is not None and 0 < state.layout.slots <= self._replica.gate.running
        if update.policy is InFlightPolicy.KEEP and is_full and self._probe:
            return InFlightPolicy.RECOMPUTE  # which frees the slots, so that the probe need not wait for one
        return update.policy

    async def _try(self, update: WeightUpdate, policy: InFlightPolicy) -> None:
        if policy is InFlightPolicy.ABORT:
            self._replica.trial.withhold(False)  # the callers must hear of the abort, even in a frozen fleet
        with ExitStack() as pause:
            pause.enter_context(self._replica.gate.held())
            await self._swap.pause(update, policy, stop_draining=lambda: self._state.halted)
            installed = await self._install(update, policy)
            if self._probe and self._state.stays_asleep:
                raise _ProbePutOff("A probe cannot run until the fleet is fully awake.")
            if self._state.needs_trial(update):
                await self._put_on_trial(installed, open_gate=pause.close)
                self._replica.trial.withhold(self._state.frozen and policy is not InFlightPolicy.ABORT)
                await self._steering.follow_state(is_resumed=True)
            else:
                await self._serve(installed)
                await self._steering.follow_state()
                self._swap.end_pause()

    async def _put_on_trial(self, update: WeightUpdate, open_gate: Callable[[], None]) -> None:
        """Resumes the engine, and serves the release if it computes what it should."""
        state, self._has_decoded = self._state, True
        state.waking = bool(state.asleep)
        with self._replica.trial.held():
            if self._probe:
                await self._swap.probe(self._probe, update.timeout, self._steering.resume)
                self._swap.end_pause()
            else:
                await self._steering.resume()
                self._swap.end_pause()
                state.on_trial = update
                self._replica.changed()
                open_gate()
                await self._swap.check_logits(state.ordinary_tokens, update.timeout)
            await self._serve(update)

    async def _serve(self, update: WeightUpdate) -> None:
        """Saves the release first, so that no restart takes back a version that a caller has seen.

        The goal may go unsaved, since the operator names it again to an agent that has lost its orders.
        """
        state = self._state
        try:
            await self._replica.save(update)
        except OSError as error:
            if update.version > state.goal.version:
                message = f"This replica cannot save its state: {error}. Make room on its volume `stage`."
                raise _NotSaved(message) from error
        state.proven, state.live = update, True
        state.on_trial, state.waking = None, False
        self._replica.changed()

    async def _go_back(self, update: WeightUpdate, previous: WeightUpdate | None, error: ProofFailed) -> None:
        state = self._state
        state.on_trial, state.waking = None, False
        log.error("Version %s failed its proof: %s", update.version, error)
        if update.group or not isinstance(error, _ProbePutOff):
            reason = _REASONS.get(type(error), "ProofFailed")
            state.failures[update.id] = Failure(reason, str(error), local=isinstance(error, _NotSaved))
        if self._has_decoded:
            await self._swap.discard_requests()
        # A replica that has just woken must put the version before on trial too, in a swap of its own.
        if previous and state.can_load(previous) and (state.live or not self._has_decoded):
            try:
                await self._serve(await self._install(previous, InFlightPolicy.RECOMPUTE))
            except ProofFailed as second:
                raise EngineError(f"Going back to version {previous.version} failed. {second}") from second
            await self._steering.follow_state()
        elif self._has_decoded:
            # The engine itself is sound, so it waits, paused and out of rotation, for a version that is too.
            state.live, state.followed = False, state.ordered
        else:
            raise EngineError(f"Version {update.version} failed its proof. {error}") from error

    async def _install(self, update: WeightUpdate, policy: InFlightPolicy) -> WeightUpdate:
        state, staged = self._state, self._state.staged[update.id]
        state.prepared = None
        if state.engine_holds != staged.digest:
            await self._swap.load(self._receive(update) if update.group else self._load(update))
        state.engine_holds = staged.digest
        if staged.is_adapter:
            state.adapter_versions.add(update.version)
        else:
            state.adapter_versions.discard(update.version)
        await self._swap.settle(update, policy, has_encoder=bool(state.layout and state.layout.has_encoder))
        return replace(update, digest=staged.digest)

    async def _load(self, update: WeightUpdate) -> ApplyMethod:
        state, staged = self._state, self._state.staged[update.id]
        state.engine_holds = None
        if not staged.is_adapter:
            return await self._engine.load(staged.digest, staged.path, update.timeout)
        goal = state.goal
        continues_run = update.version > goal.version and update.version.epoch == goal.version.epoch
        return await require(self._engine.adapters).load(
            staged.digest, staged.path, update.timeout, check_base=continues_run
        )

    async def _receive(self, update: WeightUpdate) -> ApplyMethod:
        state = self._state

        def is_wanted() -> bool:
            return any(each and each.id == update.id for each in (state.agent_spec.candidate, state.goal))

        def on_write() -> None:
            state.engine_holds = None

        self._probe = await self._replica.transfer_receiver.receive(self._engine, update, is_wanted, on_write)
        return ApplyMethod.TRANSFER
