"""Where a run stands with its fleet: whether it is fenced, and which versions it can sample from."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.connection.fencing import superseded_by, watch_until_fenced
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.connection.gateway import GatewayClient
from rollout_fleet.client.errors import Fenced, Paused
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.publish.publications import Publications
from rollout_fleet.client.rollouts.stream import AsyncRollouts
from rollout_fleet.runtime.signal import Signal
from rollout_fleet.trajectories.trajectory import Trajectory

T = TypeVar("T")

WEIGHTS_LOST = "WeightsLost"
_WAKING_SECONDS = 1
"""A gateway may hear that the fleet has woken a moment after the trainer has."""


class Standing:
    """Passes what it learns of a run's fleet and versions on to all that sample for the run.

    Only the event loop may call it.
    """

    def __init__(self, api: FleetApi, fleet: RolloutReplica, first: WeightVersion) -> None:
        self.publications = Publications(first.version, self._note_ending)
        self.fence: Fenced | None = None
        self.knows_of_fence = False
        """Whether the trainer has been told of the fence, or has put it up itself."""
        self.lost: WeightVersion | None = None
        """A version of this run that is the fleet's target, and that no replica has any more."""
        self.streams: list[AsyncRollouts] = []
        self._api = api
        self._uid = fleet.metadata.uid
        self._epoch = first.epoch
        self._changes = Signal()
        self._asking = asyncio.Lock()
        self._watching: asyncio.Task[None] | None = None

    def watch(self) -> None:
        """Rank 0 always watches the fleet. The others do once they sample, to spare the API server."""

        async def watch() -> None:
            self.note_fence(await watch_until_fenced(self._api, self._uid, self._epoch, self._note_fleet))

        self._watching = self._watching or asyncio.create_task(watch())

    def note_fence(self, fence: Fenced) -> None:
        self.fence, self.lost = self.fence or fence, None
        if self._watching:
            self._watching.cancel()
        for stream in self.streams:
            self.knows_of_fence |= not stream._is_closed
            stream._note_fence(self.fence)
        self._changes.notify()

    def check_fence(self) -> None:
        if self.fence:
            self.knows_of_fence = True
            raise Fenced(*self.fence.args)

    def check_samples(self, samples: Iterable[Trajectory]) -> None:
        """Raises if they come from a later epoch, which they may show before the API server does."""
        versions = (version for each in samples for version in each.versions[-1:] if version)
        if (epoch := max((each.epoch for each in versions), default=0)) > self._epoch:
            self.note_fence(superseded_by(self._epoch, epoch))
            self.check_fence()

    def check_refusals(self) -> None:
        """Raises the error of any version that has failed without the trainer's hearing of it."""
        if error := self.publications.take_unheard(unless_fenced=self.knows_of_fence):
            self.knows_of_fence |= isinstance(error, Fenced)
            raise error

    def add_stream(self, stream: AsyncRollouts) -> None:
        self.streams = [*(each for each in self.streams if not each._is_closed), stream]
        self._keep_informed()

    def add_publication(self, publication: AsyncPublication, *, follow: bool) -> None:
        self.publications.add(publication)
        for stream in self.streams:
            stream._note_publish(publication)
        if follow or self.streams:
            self.publications.follow(publication)

    async def sample(self, work: Callable[[WeightVersion], Awaitable[T]], gateway: GatewayClient) -> T:
        """Gives `work` the oldest version that it may sample from, and ends it if that will never come."""
        self.check_fence()
        self.check_refusals()
        self._keep_informed()
        publications = self.publications
        lowest, failed_before = publications.min_version, publications.last_failed

        def is_refused() -> bool:
            return publications.min_version < lowest and publications.last_failed is not failed_before

        async def is_held_up() -> bool:
            async with self._asking:  # thousands of calls at once must not each open a socket for this
                return lowest > publications.served and (await gateway.capacity()).paused

        async def refuse_if_paused() -> None:
            """A sleeping fleet takes no version, so the gateway would hold the requests, not refuse them."""
            if await is_held_up():
                await asyncio.sleep(_WAKING_SECONDS)
                if await is_held_up():
                    raise Paused("The fleet is paused or asleep. Call resume() or wake() first.")

        async def interrupt() -> None:
            await self._changes.until(lambda: self.fence or is_refused())
            self.check_fence()
            assert publications.last_failed
            await publications.last_failed.wait()  # raises its error

        try:
            async with asyncio.TaskGroup() as tasks:
                guards = tasks.create_task(refuse_if_paused()), tasks.create_task(interrupt())
                result = await work(WeightVersion(self._epoch, lowest))
                for guard in guards:
                    guard.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        self.check_fence()
        return result

    async def close(self) -> None:
        if self._watching:
            self._watching.cancel()
            await asyncio.gather(self._watching, return_exceptions=True)
        await self.publications.close()

    def _keep_informed(self) -> None:
        self.watch()
        if pending := self.publications.pending:
            self.publications.follow(pending)

    def _note_fleet(self, fleet: RolloutReplica) -> None:
        target = fleet.status.target if fleet.status.holds(WEIGHTS_LOST) else None
        self.lost = target if target and target.epoch == self._epoch and not self.fence else None

    def _note_ending(self, publication: AsyncPublication) -> None:
        for stream in self.streams:
            stream._note_ending(publication, publication._error, self.publications.served)
        self._changes.notify()
