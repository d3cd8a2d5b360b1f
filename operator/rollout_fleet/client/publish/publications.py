"""What has become of the versions that a run published, and which failures the trainer has yet to hear of."""

import asyncio
from collections.abc import Callable
from functools import partial

from rollout_fleet.api.weight_sync import SyncPhase, WeightSyncStatus
from rollout_fleet.client.errors import Fenced
from rollout_fleet.client.publish.publication import AsyncPublication


class Publications:
    """The record of one run's versions. Only the event loop may touch it."""

    def __init__(self, first_version: int, on_ending: Callable[[AsyncPublication], None]) -> None:
        self.served = first_version
        """The newest version that is known to be served."""
        self.highest = first_version
        self.last: AsyncPublication | None = None
        self.last_failed: AsyncPublication | None = None
        self.unfinished: dict[AsyncPublication, asyncio.Task[WeightSyncStatus]] = {}
        """Those that are being followed, each with the task that follows it."""
        self._unheard: list[AsyncPublication] = []
        self._on_ending = on_ending
        self._last_has_ended = False

    @property
    def pending(self) -> AsyncPublication | None:
        """The newest version above the served one that may still land."""
        open_ = [*self.unfinished, *([self.last] if self.last and not self._last_has_ended else [])]
        hopeful = (each for each in open_ if not (each._error or each._was_raised))
        newest = max(hopeful, key=lambda each: each.version, default=None)
        return newest if newest and newest.version.version > self.served else None

    @property
    def min_version(self) -> int:
        """The oldest version that a sample may come from, if it is asked for now."""
        pending = self.pending
        return pending.version.version if pending and not pending._is_transfer else self.served

    def add(self, publication: AsyncPublication) -> None:
        self.last, self._last_has_ended = publication, False
        self.highest = max(self.highest, publication.version.version)

    def follow(self, publication: AsyncPublication) -> None:
        if publication not in self.unfinished:
            self.unfinished[publication] = task = publication._follow()
            task.add_done_callback(partial(self._note_ending, publication))

    def take_unheard(self, *, unless_fenced: bool = False) -> BaseException | None:
        """Returns one error for all the failures that no call has raised. The caller must raise it."""
        unheard = [each for each in self._unheard if not each._is_heard]
        self._unheard.clear()
        for each in unheard:
            each._awaited = each._was_raised = True
        errors = [each._error for each in unheard if each._error]
        errors = [each for each in errors if not (unless_fenced and isinstance(each, Fenced))]
        for later in errors[1:]:
            errors[0].add_note(str(later))
        return next(iter(errors), None)

    async def await_written(self) -> None:
        """Returns once the last version is written and posted, or its failure is on record."""
        if (last := self.last) and not self._last_has_ended:
            await asyncio.wait([last._posted])
            if not last._posted.cancelled() and last._posted.exception() and not self._last_has_ended:
                self.follow(last)
                await asyncio.wait([last._follow()])

    async def await_verdicts(self, default_seconds: float) -> None:
        """Returns once the fleet has served or refused each version that nobody is waiting for."""
        for publication, task in list(self.unfinished.items()):
            if publication._is_heard:
                continue
            await asyncio.wait([publication._posted])
            spec = None if publication._posted.exception() else publication._posted.result().spec
            # A sync has its timeout once to be proven, and once more to reach every replica.
            await asyncio.wait([task], timeout=2 * ((spec and spec.timeout_seconds) or default_seconds) + 60)
            if not task.done():
                raise TimeoutError(
                    f"The fleet has neither served nor refused version {publication.version} in its time. "
                    "See `rollout-fleet status`."
                )

    def abandon_earlier(self) -> None:
        """Stops following all versions but the last, whose upload would otherwise wait for them to end.

        They may never end, if the fleet sleeps or the API server is down.
        """
        for publication, task in self.unfinished.items():
            if publication is not self.last:
                task.cancel()

    async def close(self) -> None:
        for task in self.unfinished.values():
            task.cancel()
        await asyncio.gather(*self.unfinished.values(), return_exceptions=True)

    def _note_ending(self, publication: AsyncPublication, task: "asyncio.Task[WeightSyncStatus]") -> None:
        del self.unfinished[publication]
        self._last_has_ended |= publication is self.last
        if task.cancelled():
            return
        if task.exception():
            self.last_failed = publication
            self._unheard = [*(each for each in self._unheard if not each._is_heard), publication]
        elif task.result().phase is SyncPhase.COMPLETE:
            self.served = max(self.served, publication.version.version)
        self._on_ending(publication)
