"""The loop that keeps the wanted releases staged. It runs beside the engine and never touches it."""

import asyncio
import logging

from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.staging import StagingArea
from rollout_fleet.protocol.replica import Failure, Release
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights

log = logging.getLogger(__name__)

RETRY_SECONDS = 5


class Stager:
    def __init__(self, replica: Replica, area: StagingArea) -> None:
        self._replica = replica
        self._state = replica.state
        self._area = area

    async def run(self) -> None:
        while True:
            if not await self._replica.changes.until(self._has_work, RETRY_SECONDS):
                await self._retry_goal()
            await self._drop_unwanted()
            if release := self._state.next_to_stage():
                await self._stage(release)

    def _has_work(self) -> bool:
        return bool(self._state.next_to_stage() or self._unwanted())

    def _unwanted(self) -> set[str]:
        known = self._state.staged.keys() | self._state.failures.keys()
        return known - {release.id for release in self._state.wanted()}

    async def _drop_unwanted(self) -> None:
        if unwanted := self._unwanted():
            for release_id in unwanted:
                self._state.staged.pop(release_id, None)
                self._state.failures.pop(release_id, None)
            self._replica.changed()
            in_use = {staged.digest for staged in self._state.staged.values()}
            await self._area.keep_only(in_use | {release.digest for release in self._state.wanted()})

    async def _retry_goal(self) -> None:
        """A candidate gets one try. The target has been proven elsewhere, so it gets as many as it takes."""
        if self._state.goal.id in self._state.failures and not self._state.swapping:
            await self._stage(self._state.goal)

    async def _stage(self, release: Release) -> None:
        self._note(f"Staging version {release.version}.")
        failure = await self._try_to_stage(release)
        if failure:
            log.warning("Cannot stage version %s: %s", release.version, failure.message)
            self._state.failures[release.id] = failure
        else:
            self._state.failures.pop(release.id, None)
        self._note("")

    async def _try_to_stage(self, release: Release) -> Failure | None:
        layout = None if release == self._state.goal else self._state.layout
        if failure := self._state.unprovable(release):
            return failure
        try:
            async with asyncio.timeout(release.timeout):
                staged = await self._area.stage(release, layout, self._note_wait)
        except IncompleteWeights as error:
            return Failure("MissingWeights", str(error))
        except BadWeights as error:
            return Failure("BadWeights", str(error))
        except TimeoutError:
            return Failure("StagingFailed", f"Staging took over {release.timeout:g} s.", local=True)
        except OSError as error:
            return Failure("StagingFailed", f"Cannot copy the weights: {error}.", local=True)
        self._state.staged[release.id] = staged
        return None

    def _note_wait(self, problem: str) -> None:
        self._note(f"Waiting for files: {problem}")

    def _note(self, text: str) -> None:
        self._state.staging_note = text
        self._replica.changed()
