"""The loop that keeps the wanted releases staged. It runs beside the engine and never touches it."""

import asyncio
import logging
from dataclasses import replace

from msgspec import structs

from rollout_fleet.agent import plan
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.staging.area import StagingArea
from rollout_fleet.agent.staging.backoff import Backoff
from rollout_fleet.agent.staging.job import StagingJob
from rollout_fleet.agent.staging.record import Staged
from rollout_fleet.agent.state import SETTLED, FailuresCleared, ReplicaState, StagingChanged, UpdateFailed
from rollout_fleet.api.uris import UPLOAD_SCHEME, scheme_of
from rollout_fleet.protocol.replica import Failure, WeightUpdate
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.redaction import hide_secrets
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights

log = logging.getLogger(__name__)

RETRY_SECONDS = 5
MAX_RETRY_SECONDS = 120
"""A try at a failing target may read the whole checkpoint, so the waits between tries double up to this."""
_NOT_FOUND = ("MissingWeights", "StagingFailed")
_TIDY_SECONDS = 0.1
"""Weights become unwanted in a swap's pause. Their files stay so long, lest their removal lengthen it."""
_SWEEP_SECONDS = 60
"""How often an idle agent looks for files that a broken-off staging left."""


class Stager:
    def __init__(self, replica: Replica, area: StagingArea) -> None:
        self._replica = replica
        self._area = area
        self._sweep_due = 0.0
        self._backoff = Backoff(RETRY_SECONDS, MAX_RETRY_SECONDS)

    @property
    def _state(self) -> ReplicaState:
        return self._replica.state

    async def run(self) -> None:
        while True:
            if not await self._replica.changes.until(self._has_work, RETRY_SECONDS):
                has_leftovers = self._area.copies.held.keys() - self._in_use()  # as for a peer's lease
                if has_leftovers or self._state.failures or clock.monotonic() > self._sweep_due:
                    await self._tidy()
                await self._retry_goal()
            await self._drop_unwanted()
            if update := plan.next_to_stage(self._state):
                await self._stage(update)

    def _has_work(self) -> bool:
        return bool(plan.next_to_stage(self._state) or self._unwanted())

    def _unwanted(self) -> set[str]:
        state = self._state
        # A direct transfer is staged only for as long as the engine holds it, or can still receive it.
        lost = (
            each.id
            for each in plan.wanted_updates(state)
            if not state.swap and plan.why_unreceivable(state, each)
        )
        known = state.staging.staged.keys() | state.failures.keys()
        return (
            known - {update.id for update in plan.wanted_updates(state)} | state.staging.staged.keys() & lost
        )

    async def _drop_unwanted(self) -> None:
        if unwanted := self._unwanted():
            wanted = {update.id for update in plan.wanted_updates(self._state)}
            self._replica.send(StagingChanged(self._state.staging.without(unwanted)))
            self._replica.send(FailuresCleared(unwanted - wanted))
            await self._replica.changes.until(lambda: plan.next_to_stage(self._state), _TIDY_SECONDS)
            await self._tidy()

    async def _tidy(self) -> None:
        if plan.wanted_updates(self._state):
            self._sweep_due = clock.monotonic() + _SWEEP_SECONDS
            await self._area.tidy(self._in_use(), self._state.proven.version if self._state.proven else None)

    def _in_use(self) -> set[str | None]:
        return {each.digest for each in plan.wanted_updates(self._state)} | {
            each.digest for each in self._state.staging.staged.values()
        }

    async def _retry_goal(self) -> None:
        """A candidate gets one try. The target has been proven elsewhere, so it gets as many as it takes."""
        state, goal = self._state, self._state.goal
        if state.swap:
            return
        if failure := state.failures.get(goal.id):
            # A trainer may upload the version again at any time, and looking for that reads nothing.
            awaits_upload = scheme_of(goal.uri or "") == UPLOAD_SCHEME and failure.reason in _NOT_FOUND
            if awaits_upload or self._backoff.is_due((goal.id, state.agent_spec.peers)):
                await self._stage(goal)
        elif state.phase in SETTLED and state.proven and state.proven.id == goal.id:
            self._backoff.reset()

    async def _stage(self, update: WeightUpdate) -> None:
        self._note(f"Staging version {update.version}.")
        failure = await self._try_to_stage(update)
        if failure:
            log.warning("Cannot stage version %s: %s", update.version, failure.message)
            failure = structs.replace(failure, message=hide_secrets(failure.message))
            self._replica.send(UpdateFailed(update.id, failure))
        else:
            self._replica.send(FailuresCleared({update.id}))
        self._note("")

    async def _try_to_stage(self, update: WeightUpdate) -> Failure | None:
        if failure := plan.why_unprovable(self._state, update) or plan.why_unreceivable(self._state, update):
            return failure
        try:
            async with asyncio.timeout(update.timeout):
                staged = await self._unless_withdrawn(update)
        except IncompleteWeights as error:
            return Failure("MissingWeights", str(error))
        except BadWeights as error:
            return Failure("BadWeights", str(error))
        except TimeoutError:
            return Failure("StagingFailed", f"Staging took over {update.timeout:g} s.", local=True)
        except OSError as error:
            return Failure("StagingFailed", f"Cannot copy the weights: {error}.", local=True)
        except Exception as error:  # every agent gets the same release, so one that ended them would end all
            log.exception("Staging broke off")
            return Failure("StagingFailed", f"Staging broke off: {error!r}.", local=True)
        if staged:
            self._replica.send(StagingChanged(self._state.staging.with_staged(update.id, staged)))
        return None

    async def _unless_withdrawn(self, update: WeightUpdate) -> Staged | None:
        """A target that is overtaken is still finished, or a slow replica would never get any."""
        state, loop = self._state, asyncio.get_running_loop()
        job = StagingJob(
            update,
            layout=None if update == state.goal else state.engine.layout,
            in_place=state.engine.layout is None or state.engine.layout.in_place,
            peers=state.agent_spec.peers,
            on_change=lambda: loop.call_soon_threadsafe(self._replica.changes.notify),
        )
        staging = asyncio.create_task(self._area.stage(job, self._note_wait))
        staging.add_done_callback(lambda _: self._replica.changes.notify())
        try:
            await self._replica.changes.until(
                lambda: staging.done() or plan.is_withdrawn(self._state, update)
            )
            return staging.result() if staging.done() else None
        finally:
            staging.cancel()

    def _note_wait(self, problem: str) -> None:
        self._note(f"Waiting for files: {problem}")

    def _note(self, text: str) -> None:
        self._replica.send(StagingChanged(replace(self._state.staging, note=text)))
