"""One replica's state, the gate that follows it, and the report that tells of it."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.meter import Meter
from rollout_fleet.agent.proxy.gate import Gate
from rollout_fleet.agent.proxy.output_hold import OutputHold
from rollout_fleet.agent.sources.weight_transfer import WeightTransferReceiver
from rollout_fleet.agent.state import ReplicaState
from rollout_fleet.agent.state_file import Saved, StateFile
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.protocol.replica import AgentStatus, Push, WeightUpdate
from rollout_fleet.runtime import clock, randomness, threads
from rollout_fleet.runtime.signal import Signal

log = logging.getLogger(__name__)

_QUICK_SWAP_SECONDS = 0.05


class Replica:
    """Whoever changes `state` calls `changed` before its next await."""

    def __init__(self, state_file: Path) -> None:
        self._state_file = StateFile(state_file)
        self._saving = asyncio.Lock()
        self._on_disk: Saved | None = None
        self._withdrawn: list[Push] = []
        """Earlier pushes whose permit for a candidate a restart could still bring back."""
        self._boot = randomness.token_hex(4)
        self._revisions = 0
        self._reported = AgentStatus()
        self.state = ReplicaState()
        self.changes = Signal()
        self.gate = Gate(self.changes)
        self.meter = Meter(self.state, self.gate)
        self.trial = OutputHold()
        self.transfer_receiver = WeightTransferReceiver(self.changes)
        self.engine: Engine | None = None
        self.engine_stuck = False
        """The engine was told to end and has not, so only its liveness probe can end it."""
        saved = self._state_file.read()
        self.state.push, self.state.proven = saved.push, saved.proven
        self.changed()

    def changed(self) -> None:
        self.gate.set_mode(self.state.refusal(), frozen=self.state.frozen or bool(self.state.asleep))
        if not self.state.frozen:
            self.trial.withhold(False)
        self.changes.notify()

    async def take(self, push: Push) -> None:
        state, held, before = self.state, self.state.push, self.state.agent_spec
        state.accept(push)
        if held and state.withdraws_permit(before):
            self._withdrawn.append(held)
            self.changed()
            await asyncio.shield(self._save_withdrawal(held))
        else:
            self.changed()
            if not state.only_stages(before):
                await asyncio.shield(self._save_orders())

    def agent_status(self) -> AgentStatus:
        """Its revision changes exactly when its contents do.

        The operator fails a sync once every report shows that its permit is gone, so no report shows that
        until it has been saved.
        """
        agent_status = self.state.agent_status(idle=not self.gate.running)
        if self._withdrawn:
            agent_status = replace(agent_status, push=self._withdrawn[0])
        if agent_status != self._reported:
            self._reported, self._revisions = agent_status, self._revisions + 1
        return replace(agent_status, revision=f"{self._boot}-{self._revisions}")

    async def end_timed_pauses(self) -> None:
        state = self.state
        while True:
            await self.changes.until(lambda: state.agent_spec.paused_until)
            push = state.push
            assert push and push.agent_spec.paused_until
            left = push.agent_spec.paused_until - clock.time()
            if not await self.changes.until(partial(lambda seen: state.push is not seen, push), left):
                serving = replace(push.agent_spec, state=FleetState.SERVING, paused_until=None)
                state.push = Push(push.generation, serving) if state.push is push else state.push
                self.changed()

    async def save(self, proven: WeightUpdate | None = None) -> None:
        """Saves the orders and the proven release, or `proven` in its place. Raises OSError if it cannot."""
        async with self._saving:
            if (saved := Saved(self.state.push, proven or self.state.proven)) != self._on_disk:
                self._on_disk = None
                try:
                    await threads.run(self._state_file.write, saved)
                except OSError as error:
                    log.warning("Could not save the agent's state: %s", error)
                    raise
                self._on_disk = saved

    def flush_soon(self) -> None:
        asyncio.get_running_loop().run_in_executor(None, self._state_file.flush)

    async def _save_orders(self) -> None:
        """A swap saves the orders too, so one that is due goes first, and then waits for no other save."""
        state, proven = self.state, self.state.proven
        if state.next_to_swap() and not state.swapping:
            await self.changes.until(lambda: state.proven is not proven, _QUICK_SWAP_SECONDS)
        with suppress(OSError):
            await self.save()

    async def _save_withdrawal(self, withdrawn: Push) -> None:
        with suppress(OSError):  # the saved orders are then void, which is as good
            await self.save()
        await threads.run(self._state_file.flush)
        self._withdrawn.remove(withdrawn)
        self.changed()
