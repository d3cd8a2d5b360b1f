"""Keeps track of whether a run is fenced, and of which of its versions the fleet serves."""

import asyncio
from typing import Protocol

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.connection.fencing import watch_until_fenced
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import Fenced
from rollout_fleet.client.publish.publication import AsyncPublication, PublicationLog
from rollout_fleet.runtime.signal import Signal


class Stream(Protocol):
    """A stream of rollouts, which paces itself by what the tracker tells it."""

    _is_closed: bool

    def _note_publish(self, publication: AsyncPublication, /) -> None: ...

    def _note_ending(
        self, publication: AsyncPublication, error: BaseException | None, served: int, /
    ) -> None: ...

    def _note_fence(self, error: Fenced, /) -> None: ...

    async def close(self) -> None: ...


class RunTracker:
    """Passes what it learns of a run's fleet and versions on to everything that samples for the run.

    `uid` is that of the fleet on which the run began. Only the event loop may change the tracker.
    """

    def __init__(self, api: FleetApi, uid: str, first_version: WeightVersion) -> None:
        self.epoch = first_version.epoch
        self.publications = PublicationLog(first_version.version, self._on_version_finished)
        self.streams: list[Stream] = []
        self.fenced: Fenced | None = None
        """The error that says why the run is over, once it is."""
        self.is_fencing_reported = False
        """Whether the trainer has been told that the run is over, or has ended it by beginning another."""
        self.changes = Signal()
        """Notified when a version has finished, and when the run is fenced."""
        self._api = api
        self._uid = uid
        self._watch: asyncio.Task[None] | None = None
        self._lost_version: WeightVersion | None = None
        """A version of this run that is the fleet's target, and that no replica has any more."""

    def watch_fleet(self) -> None:
        """Starts watching the fleet, unless the tracker already does."""

        async def watch() -> None:
            self.mark_fenced(
                await watch_until_fenced(self._api, self._uid, self.epoch, self._on_fleet_changed)
            )

        if self._watch is None:
            self._watch = asyncio.create_task(watch())

    def prepare_for_sampling(self) -> None:
        """Follows the fleet and the pending version. To spare the API server, most ranks begin only here."""
        self.watch_fleet()
        if pending := self.publications.pending:
            self.publications.follow(pending)

    def add_stream(self, stream: Stream) -> None:
        self.streams = [each for each in self.streams if not each._is_closed]
        self.streams.append(stream)
        self.prepare_for_sampling()

    def add_publication(self, publication: AsyncPublication, *, follow: bool) -> None:
        self.publications.add(publication)
        for stream in self.streams:
            stream._note_publish(publication)
        if follow or self.streams:
            self.publications.follow(publication)

    def mark_fenced(self, error: Fenced) -> None:
        """Records that the run is over. If it was already, the first cause stands."""
        self.fenced = self.fenced or error
        self._lost_version = None
        if self._watch:
            self._watch.cancel()
        for stream in self.streams:
            if not stream._is_closed:
                self.is_fencing_reported = True  # the stream raises it at its next read
            stream._note_fence(self.fenced)
        self.changes.notify()

    def raise_if_fenced(self) -> None:
        if self.fenced:
            self.is_fencing_reported = True
            raise Fenced(*self.fenced.args)

    def raise_unreported_failure(self) -> None:
        """Raises the error of any version that has failed without the trainer's seeing it."""
        if error := self.publications.take_unreported(ignore_fenced=self.is_fencing_reported):
            if isinstance(error, Fenced):
                self.is_fencing_reported = True
            raise error

    def version_to_refill(self) -> WeightVersion | None:
        """Returns the version that the fleet has lost, unless a newer one is on its way to replace it."""
        return None if self.publications.unfinished else self._lost_version

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()
            await asyncio.gather(self._watch, return_exceptions=True)
        await self.publications.close()

    def _on_fleet_changed(self, fleet: RolloutReplica) -> None:
        target = fleet.status.target
        is_own = target is not None and target.epoch == self.epoch and not self.fenced
        self._lost_version = target if is_own and fleet.status.holds("WeightsLost") else None

    def _on_version_finished(self, publication: AsyncPublication) -> None:
        for stream in self.streams:
            stream._note_ending(publication, publication._error, self.publications.served)
        self.changes.notify()
