"""One replica's state, the gate that follows it, and the report that tells of it."""

import asyncio
import logging
import os
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from rollout_fleet.agent.engine import Engine
from rollout_fleet.agent.gate import Gate
from rollout_fleet.agent.intake import Intake
from rollout_fleet.agent.meter import Meter
from rollout_fleet.agent.state import ReplicaState
from rollout_fleet.agent.trial import Trial
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.protocol.replica import Push, Release, Report
from rollout_fleet.protocol.signal import Signal

log = logging.getLogger(__name__)

_QUICK_SWAP_SECONDS = 0.05


class _Saved(msgspec.Struct, frozen=True):
    push: Push | None
    proven: Release | None


def _read(state_file: Path) -> _Saved:
    try:
        return msgspec.json.decode(state_file.read_bytes(), type=_Saved)
    except FileNotFoundError:
        pass
    except msgspec.DecodeError as error:  # as after a loss of power
        log.warning("The agent's saved state is damaged, so it waits for the operator: %s", error)
    return _Saved(None, None)


class Replica:
    """Whoever changes `state` calls `changed` before its next await."""

    def __init__(self, state_file: Path) -> None:
        self._state_file = state_file
        self._saving = asyncio.Lock()
        self._on_disk: _Saved | None = None
        self._boot = uuid.uuid4().hex[:8]
        self._revisions = 0
        self._reported = Report()
        self.state = ReplicaState()
        self.changes = Signal()
        self.gate = Gate(self.changes)
        self.meter = Meter(self.state, self.gate)
        self.trial = Trial()
        self.intake = Intake(self.changes)
        self.engine: Engine | None = None
        self.engine_stuck = False
        """The engine was told to end and has not, so only its liveness probe can end it."""
        saved = _read(state_file)
        self.state.push, self.state.proven = saved.push, saved.proven
        self.changed()

    def changed(self) -> None:
        self.gate.set_mode(self.state.refusal(), frozen=self.state.frozen or bool(self.state.asleep))
        self.changes.notify()

    async def take(self, push: Push) -> None:
        """A swap saves all, so one that is due goes first. Its pause then waits for no other save."""
        state, before, proven = self.state, self.state.directive, self.state.proven
        state.accept(push)
        self.changed()
        patience = _QUICK_SWAP_SECONDS if state.next_to_swap() and not state.swapping else 0

        async def save() -> None:
            if patience:
                await self.changes.until(lambda: state.proven is not proven, patience)
            await self.save()

        if not state.only_stages(before):
            await asyncio.shield(save())

    def report(self) -> Report:
        """Its revision changes exactly when its contents do."""
        report = self.state.report(idle=not self.gate.running)
        if report != self._reported:
            self._reported, self._revisions = report, self._revisions + 1
        return replace(report, revision=f"{self._boot}-{self._revisions}")

    async def end_timed_pauses(self) -> None:
        state = self.state
        while True:
            await self.changes.until(lambda: state.directive.paused_until)
            push = state.push
            assert push and push.directive.paused_until
            left = push.directive.paused_until - time.time()
            if not await self.changes.until(partial(lambda seen: state.push is not seen, push), left):
                serving = replace(push.directive, state=FleetState.SERVING, paused_until=None)
                state.push = Push(push.sequence, serving) if state.push is push else state.push
                self.changed()

    async def save(self, proven: Release | None = None) -> None:
        """Lets a restarted agent go on with the operator down."""

        def write(saved: _Saved) -> None:
            text, self._on_disk = msgspec.json.encode(saved), None
            draft = self._state_file.with_suffix(".draft")
            try:
                with draft.open("wb") as file:
                    # Without this ext4 flushes it at the rename, in a swap's pause. Not all systems have it.
                    with suppress(AttributeError, OSError):
                        os.posix_fallocate(file.fileno(), 0, len(text))
                    file.write(text)
                draft.replace(self._state_file)
                self._on_disk = saved
            except OSError as error:
                # An old state could bring back an old version, while with none the agent waits for orders.
                log.warning("Could not save the agent's state: %s", error)
                self._state_file.unlink(missing_ok=True)

        async with self._saving:
            if (saved := _Saved(self.state.push, proven or self.state.proven)) != self._on_disk:
                await asyncio.to_thread(write, saved)
