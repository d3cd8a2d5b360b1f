"""A trainer's hold on one epoch of a fleet.

Publishing is written as blocking code, which the ranks of a sharded trainer go through in step. It runs on
threads, and hands its calls to Kubernetes back to the event loop.
"""

import asyncio
import operator
import threading
from dataclasses import dataclass
from functools import partial
from typing import Unpack

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncPhase, SyncSource, WeightSyncStatus
from rollout_fleet.client.adapter_source import Adapter
from rollout_fleet.client.direct import DirectTransfer
from rollout_fleet.client.errors import Fenced, FleetError, Unavailable
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publication import AsyncPublication
from rollout_fleet.client.publisher import Publisher
from rollout_fleet.client.resources import FleetResources
from rollout_fleet.client.rollouts.groups import SAMPLE_SECONDS, EpisodeFunction, Keep, Recipe, Reward
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.source import Prompts
from rollout_fleet.client.rollouts.stream import AsyncRollouts, State
from rollout_fleet.client.sampler import Sampler
from rollout_fleet.client.sampling import Sampling
from rollout_fleet.client.syncing import SyncOptions, build_sync_spec, check_sync
from rollout_fleet.client.weights_source import Source, Weights
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.trajectories.queue.handle import TrajectoryQueue
from rollout_fleet.weights.store import Contents
from rollout_fleet.weights.team import Team


@dataclass(frozen=True)
class PublishOrder:
    """All that `publish` is told but the weights."""

    number: int
    keep: bool
    probe: Probe | None
    options: SyncOptions
    adapter: Adapter = False

    def check(self, fleet: RolloutReplica | None = None) -> None:
        check_sync(self.number, self.options)
        if not isinstance(self.probe, Probe | None):
            raise TypeError(f"probe must be a Probe(token_ids, logprobs), not a {type(self.probe).__name__}.")
        if self.keep and fleet and fleet.spec.weight_store is None:
            raise ValueError(
                f"Fleet {fleet.metadata.name} has nowhere to keep a version. Set its spec.weightStore."
            )


class AsyncRun:
    """Made by `AsyncFleet.begin`."""

    def __init__(
        self,
        resources: FleetResources,
        fleet: RolloutReplica,
        epoch: int,
        first_version: int,
        publisher: Publisher,
        team: Team,
        loop: asyncio.AbstractEventLoop,
        sampler: Sampler,
    ) -> None:
        self.epoch = epoch
        self._resources = resources
        self._fleet = fleet
        self._publisher = publisher
        self._team = team
        self._loop = loop
        self._publishing = threading.Lock()
        self._chain_in_doubt = False
        self._is_closed = False
        self._unfinished: set[asyncio.Task[WeightSyncStatus]] = set()
        self._last: AsyncPublication | None = None
        self._sampler = sampler
        self._streams: list[AsyncRollouts] = []
        self._newest: AsyncPublication | None = None
        """The last one published, unless it has failed."""
        self._served = self._highest = first_version

    def rollouts(
        self,
        prompts: Prompts,
        *,
        group_size: int = 1,
        max_staleness: int | None = 1,
        reward: Reward | None = None,
        keep: Keep | None = None,
        episode: EpisodeFunction | None = None,
        timeout: float | None = SAMPLE_SECONDS,
        rank: int | None = None,
        world_size: int | None = None,
        queue: TrajectoryQueue | None = None,
        state: State | None = None,
        **sampling: Unpack[Sampling],
    ) -> AsyncRollouts:
        """A stream of groups, one for each prompt, which keeps the fleet's slots full while versions land."""
        if max_staleness is not None and operator.index(max_staleness) < 0:
            raise ValueError(f"max_staleness must be 0 or more, or None, but it is {max_staleness}.")
        if (rank is None) != (world_size is None):
            raise ValueError("Give both rank and world_size, or neither.")
        published = self._newest.version.version if self._newest else self._served
        stream = AsyncRollouts(
            prompts,
            Recipe(group_size, sampling, reward, keep, episode, timeout),
            Pacing(max_staleness, published, self._served),
            self._sampler,
            epoch=self.epoch,
            rank=self._team.rank if rank is None else rank,
            world_size=self._team.size if world_size is None else world_size,
            state=state,
            queue=queue,
        )
        self._streams = [*(each for each in self._streams if not each._is_closed), stream]
        if self._newest:
            self._follow(self._newest)
        return stream

    async def publish(
        self,
        model: Weights,
        version: int,
        *,
        keep: bool = False,
        probe: Probe | None = None,
        adapter: Adapter = False,
        **options: Unpack[SyncOptions],
    ) -> AsyncPublication:
        """Returns once the weights are copied. They are written and served in the background."""
        return await asyncio.to_thread(
            self._publish, model, PublishOrder(version, keep, probe, options, adapter)
        )

    def direct_transfer(self, **options: Unpack[SyncOptions]) -> DirectTransfer:
        """For weights that go straight to the engines. Call its methods off the event loop."""
        check_sync(0, options)
        if self._team.size > 1:
            raise ValueError("One rank makes a direct transfer's calls. Begin its run with collective=False.")
        return DirectTransfer(
            self._sampler.gateway, self._loop, partial(self._announce_transfer, options), self._find_asleep
        )

    async def _find_asleep(self) -> tuple[str, ...]:
        _unless(await self._find_fence())
        return (await self._resources.read()).spec.asleep

    async def _announce_transfer(
        self, options: SyncOptions, number: int | None, source: SyncSource
    ) -> AsyncPublication:
        if self._is_closed:
            raise FleetError("The connection to the fleet was closed.")
        version = WeightVersion(self.epoch, self._highest + 1 if number is None else operator.index(number))
        spec = build_sync_spec(self._resources.name, version, source, options)
        _unless(await self._flush())
        return self._announce(version, asyncio.create_task(self._resources.post_sync(self._fleet, spec)))

    def _publish(self, model: Weights, order: PublishOrder) -> AsyncPublication:
        """Memory holds the last version and this one at most, however far the trainer outruns the store."""

        def get_ready() -> Source:
            order.check(self._fleet)
            unseen = wait_on(self._loop, self._flush())
            # Rank 0 speaks for all, so that an error which it has handled is not raised again.
            _unless(unseen if is_leader else None)
            return Source(model, adapter=order.adapter)

        if self._is_closed:
            raise FleetError("The connection to the fleet was closed.")
        is_leader = self._team.rank == 0
        with self._publishing:
            source = self._team.settle(get_ready)
            self._team.agree(int(order.number), "version")
            # The API server answers while the weights are copied.
            fence = asyncio.run_coroutine_threadsafe(self._find_fence(), self._loop) if is_leader else None
            contents = self._publisher.copy(source, order.probe)
            self._team.lead(lambda: _unless(fence.result() if fence else None))
            return wait_on(self._loop, self._submit(contents, order))

    async def _find_fence(self) -> FleetError | None:
        try:
            fleet = await self._resources.read()
        except FleetError as error:
            # The operator fences too, so training need not stop for the API server.
            return None if isinstance(error, Unavailable) else error
        if fleet.metadata.uid != self._fleet.metadata.uid:
            return Fenced(f"Fleet {self._resources.name} was deleted and made again. Call begin() anew.")
        if fleet.epoch > self.epoch:
            return Fenced(
                f"This run has epoch {self.epoch}, but the fleet has moved on to epoch {fleet.epoch}."
            )
        return None

    async def _submit(self, contents: Contents, order: PublishOrder) -> AsyncPublication:
        version, earlier = WeightVersion(self.epoch, int(order.number)), set(self._unfinished)

        async def write_and_post() -> str:
            if earlier and self._fleet.spec.weight_store is None:
                await asyncio.wait(earlier)  # a replica has room for one upload
            in_doubt, self._chain_in_doubt = self._chain_in_doubt, False
            return await asyncio.to_thread(self._write_and_post, contents, version, order, in_doubt)

        return self._announce(version, asyncio.create_task(write_and_post()))

    def _announce(self, version: WeightVersion, posted: "asyncio.Task[str]") -> AsyncPublication:
        self._highest = max(self._highest, version.version)
        self._last = publication = AsyncPublication(version, self._resources, posted)
        self._newest = publication
        for stream in self._streams:
            stream._note_publish(publication)
        if self._team.rank == 0 or self._streams:
            self._follow(publication)
        return publication

    def _follow(self, publication: AsyncPublication) -> None:
        if (finished := publication._follow()) not in self._unfinished:
            self._unfinished.add(finished)
            finished.add_done_callback(partial(self._note_ending, publication))

    def _write_and_post(
        self, contents: Contents, version: WeightVersion, order: PublishOrder, in_doubt: bool
    ) -> str:
        in_full = self._team.lead(lambda: in_doubt, bool)
        source = self._publisher.write(version, contents, in_full=in_full, keep=order.keep)
        spec = build_sync_spec(self._resources.name, version, source, order.options)
        name = self._team.lead(lambda: wait_on(self._loop, self._resources.post_sync(self._fleet, spec)), str)
        self._publisher.tidy(lambda: wait_on(self._loop, self._retention()))
        return name

    async def _retention(self) -> tuple[WeightVersion, int] | None:
        """A run that is shut out deletes nothing, since a rollback may have gone to any of its versions."""
        fleet = await self._resources.read()
        store, status = fleet.spec.weight_store, fleet.status
        if fleet.metadata.uid != self._fleet.metadata.uid or fleet.epoch > self.epoch:
            return None
        return (status.current or status.target, store.keep_versions) if store and status.target else None

    def _note_ending(self, publication: AsyncPublication, task: "asyncio.Task[WeightSyncStatus]") -> None:
        self._unfinished.discard(task)
        if task.cancelled():
            return
        if error := task.exception():
            # A failed version's files may be damaged, and would then take every later delta with them.
            self._chain_in_doubt = True
            self._newest = None if self._newest is publication else self._newest
        elif task.result().phase is SyncPhase.COMPLETE:
            self._served = max(self._served, publication.version.version)
        for stream in self._streams:
            stream._note_ending(publication, error, self._served)

    async def _flush(self) -> BaseException | None:
        """Waits until the last version is written and posted. Returns its error if nobody has seen it."""
        if last := self._last:
            await asyncio.wait([last._posted])
            self._last, error = None, last._posted.exception()
            is_seen, last._awaited = last._awaited or last._was_raised, last._awaited or error is not None
            return None if is_seen else error
        return None

    async def _await_posting(self) -> None:
        """Unless it waits for an earlier sync, which in turn may be waiting for the fleet to wake."""
        if self._last and self._unfinished <= {self._last._finished}:
            await asyncio.wait([self._last._posted])

    async def _close(self) -> None:
        if self._is_closed:
            return
        await asyncio.gather(*(stream.close() for stream in self._streams))
        try:
            _unless(await self._flush())
        finally:
            self._is_closed = True
            await asyncio.to_thread(self._publisher.close)
            for task in self._unfinished:
                task.cancel()
            await asyncio.gather(*self._unfinished, return_exceptions=True)


def _unless(error: BaseException | None) -> None:
    if error:
        raise error
