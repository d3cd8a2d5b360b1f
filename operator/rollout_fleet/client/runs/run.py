"""A trainer's hold on one epoch of a fleet.

Publishing is written as blocking code, which the ranks of a sharded trainer go through in step. It runs on
threads, and hands its calls to Kubernetes back to the event loop.
"""

import asyncio
import operator
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Unpack

from rollout_fleet.api.rollout_replica import WEIGHTS, RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.connection.fencing import fenced_error, superseded_by
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError, Unavailable
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publish.direct import DirectTransfer
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.publish.publisher import Publisher
from rollout_fleet.client.publish.refill import Refiller
from rollout_fleet.client.publish.syncing import (
    PostedSync,
    SyncOptions,
    build_sync_spec,
    check_sync,
    post_sync,
)
from rollout_fleet.client.rollouts.groups import (
    SAMPLE_SECONDS,
    EpisodeFunction,
    GroupFilter,
    GroupSpec,
    OnError,
    Reward,
)
from rollout_fleet.client.rollouts.pacing import Pacing
from rollout_fleet.client.rollouts.peer_rollouts import PeerRollouts
from rollout_fleet.client.rollouts.source import Prompts
from rollout_fleet.client.rollouts.stream import AsyncRollouts, State
from rollout_fleet.client.runs.pins import pinned_uris
from rollout_fleet.client.runs.standing import Standing
from rollout_fleet.client.sampling.parameters import Sampling
from rollout_fleet.client.sampling.sampler import Sampler
from rollout_fleet.client.trainer.adapter_source import Adapter
from rollout_fleet.client.trainer.devices import to_thread_on_device
from rollout_fleet.client.trainer.weights_source import Source, Weights
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.queue.handle import TrajectoryQueue
from rollout_fleet.runtime import threads
from rollout_fleet.weights.store.process_group import ProcessGroup
from rollout_fleet.weights.store.writer import Contents


@dataclass(frozen=True)
class PublishOptions:
    """The arguments of `publish` or `begin`, apart from the weights."""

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
        api: FleetApi,
        fleet: RolloutReplica,
        epoch: int,
        first_version: int,
        publisher: Publisher,
        process_group: ProcessGroup,
        loop: asyncio.AbstractEventLoop,
        sampler: Sampler,
    ) -> None:
        self.epoch = epoch
        self._api = api
        self._fleet = fleet
        self._publisher = publisher
        self._process_group = process_group
        self._loop = loop
        self._sampler = sampler
        self._standing = Standing(api, fleet, WeightVersion(epoch, first_version))
        self._publications = self._standing.publications
        self._refiller: Refiller | None = None
        self._publishing = threading.Lock()
        self._closing = asyncio.Lock()
        self._is_closed = self._is_freed = False
        self._failed_before: AsyncPublication | None = None
        """The last version that had failed when the last one was written."""

    def rollouts(
        self,
        prompts: Prompts,
        *,
        group_size: int = 1,
        max_staleness: int | None = 1,
        reward: Reward | None = None,
        keep: GroupFilter | None = None,
        episode: EpisodeFunction | None = None,
        timeout: float | None = SAMPLE_SECONDS,
        on_error: OnError = "raise",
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
        self._standing.check_fence()
        self._check_refusals()
        served, pending = self._publications.served, self._publications.pending
        process_group = self._process_group
        make_stream: Callable[..., AsyncRollouts] = AsyncRollouts
        if rank is None and queue is None:
            rank, world_size = process_group.data_rank, process_group.data_size
            if rank is None:
                raise ValueError(
                    "The model's device mesh does not tell which ranks train on the same batch. Name its "
                    "dimensions as in ('dp', 'tp'), or give this rank's data-parallel rank and world_size."
                )
            if process_group.data_peers.size > 1:
                make_stream = partial(PeerRollouts, process_group.data_peers)
        stream = make_stream(
            prompts,
            GroupSpec(group_size, sampling, reward, keep, episode, timeout, on_error),
            Pacing(max_staleness, pending.version.version if pending else served, served),
            self._sampler,
            epoch=self.epoch,
            rank=process_group.rank if rank is None else rank,
            world_size=process_group.size if world_size is None else world_size,
            state=state,
            queue=queue,
        )
        self._standing.add_stream(stream)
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
        order = PublishOptions(version, keep, probe, options, adapter)
        return await to_thread_on_device(partial(self._publish, model, order))

    def direct_transfer(self, **options: Unpack[SyncOptions]) -> DirectTransfer:
        """For weights that go straight to the engines. Call its methods off the event loop."""
        check_sync(0, options)
        if self._process_group.size > 1:
            raise ValueError("One rank makes a direct transfer's calls. Begin its run with collective=False.")
        return DirectTransfer(
            self._sampler.gateway, self._loop, partial(self._announce_transfer, options), self._find_asleep
        )

    def _start(self) -> None:
        """Begins the work that goes on between the trainer's calls. `_close` ends it."""
        if self._process_group.rank == 0:
            self._standing.watch()
        if self._fleet.spec.weight_store is None:
            # A version that is on its way fills the fleet by itself.
            self._refiller = Refiller(
                self._publisher, lambda: None if self._publications.unfinished else self._standing.lost
            )

    def _check_refusals(self) -> None:
        """Rank 0 speaks for all ranks, so that an error which it has handled is not raised again."""
        if self._process_group.rank == 0:
            self._standing.check_refusals()

    async def _find_asleep(self) -> tuple[str, ...]:
        await self._check_fence()
        return (await self._api.read()).spec.asleep

    async def _announce_transfer(
        self, options: SyncOptions, number: int | None, source: SyncSource
    ) -> AsyncPublication:
        if self._is_closed:
            raise FleetError("The connection to the fleet was closed.")
        number = self._publications.highest + 1 if number is None else operator.index(number)
        version = WeightVersion(self.epoch, number)
        spec = build_sync_spec(self._api.name, version, source, options)
        await self._await_turn()
        return self._announce(version, asyncio.create_task(post_sync(self._api, self._fleet, spec)))

    def _publish(self, model: Weights, order: PublishOptions) -> AsyncPublication:
        """Memory holds the last version and this one at most, however far the trainer outruns the store."""

        def get_ready() -> Source:
            order.check(self._fleet)
            wait_on(self._loop, self._await_turn())
            return Source(model, adapter=order.adapter)

        with self._publishing:
            if self._is_closed:
                raise FleetError("The connection to the fleet was closed.")
            if self._is_freed:  # on all ranks, which can no longer talk
                self._standing.check_fence()
            try:
                source = self._process_group.on_every_rank(get_ready)
            except Exception:
                self._share_refusal()
                raise
            self._process_group.check_same(int(order.number), "version")
            # The API server answers while the weights are copied.
            is_leader = self._process_group.rank == 0
            check = asyncio.run_coroutine_threadsafe(self._check_fence(), self._loop) if is_leader else None
            contents = self._publisher.copy(source, order.probe)
            self._process_group.on_rank_zero(lambda: check.result() if check else None)
            return wait_on(self._loop, self._submit(contents, order))

    async def _await_turn(self) -> None:
        """Waits until the last version is posted, and raises what stands in the next one's way."""
        await self._publications.await_written()
        self._standing.check_fence()
        self._check_refusals()
        self._publications.take_unheard()  # on other ranks than 0, which has just spoken for them

    def _share_refusal(self) -> None:
        """Tells the other ranks if rank 0 has raised the last version's error, so that none waits for it."""
        last = self._publications.last
        if (
            self._process_group.on_rank_zero(lambda: bool(last and last._error and last._is_heard), bool)
            and last
        ):
            last._was_raised = True

    async def _check_fence(self) -> None:
        """Asks the API server, since the watch may lag. The operator fences too, so an outage is no error."""
        with suppress(Unavailable):
            if fence := fenced_error(await self._api.find(), self._fleet.metadata.uid, self.epoch):
                self._standing.note_fence(fence)
        self._standing.check_fence()

    async def _submit(self, contents: Contents, order: PublishOptions) -> AsyncPublication:
        version = WeightVersion(self.epoch, int(order.number))
        earlier = set(self._publications.unfinished.values())

        async def write_and_post() -> PostedSync:
            if earlier and self._fleet.spec.weight_store is None:
                await asyncio.wait(earlier)  # a replica has room for one upload
            # A failed version's files may be damaged, and would then take every later delta with them.
            in_doubt = self._publications.last_failed is not self._failed_before
            self._failed_before = self._publications.last_failed
            return await threads.run(self._write_and_post, contents, version, order, in_doubt)

        return self._announce(version, asyncio.create_task(write_and_post()))

    def _announce(self, version: WeightVersion, posted: "asyncio.Task[PostedSync]") -> AsyncPublication:
        publication = AsyncPublication(version, self._api, posted)
        self._standing.add_publication(publication, follow=self._process_group.rank == 0)
        return publication

    def _write_and_post(
        self, contents: Contents, version: WeightVersion, order: PublishOptions, in_doubt: bool
    ) -> PostedSync:
        in_full = self._process_group.on_rank_zero(lambda: in_doubt, bool)
        source = self._publisher.write(version, contents, in_full=in_full, keep=order.keep)
        spec = build_sync_spec(self._api.name, version, source, order.options)
        name = self._process_group.on_rank_zero(
            lambda: wait_on(self._loop, self._api.post_sync(self._fleet, spec)), str
        )
        self._publisher.tidy(
            lambda: wait_on(self._loop, self._retention()), lambda: wait_on(self._loop, self._find_pinned())
        )
        return PostedSync(
            self._fleet, spec, name, None if self._fleet.spec.weight_store else self._upload_again
        )

    async def _upload_again(self, version: WeightVersion) -> bool:
        return self._refiller is not None and await self._refiller.upload_again(version)

    async def _retention(self) -> tuple[WeightVersion, int] | None:
        """A run that is fenced deletes nothing, since a rollback may have gone to any of its versions."""
        fleet = await self._api.read()
        store, status = fleet.spec.weight_store, fleet.status
        if fenced_error(fleet, self._fleet.metadata.uid, self.epoch):
            return None
        return (status.current or status.target, store.keep_versions) if store and status.target else None

    async def _find_pinned(self) -> list[str]:
        return [uri for fleet in await self._api.list_fleets() for uri in pinned_uris(fleet)]

    async def _await_posting(self) -> None:
        """Waits until the last version is posted, unless it is queued behind a sync that needs a wake."""
        if self._publications.unfinished.keys() <= {self._publications.last}:
            await self._publications.await_written()

    def _give_way(self, epoch: int) -> None:
        """Fences the run at once, since its own connection has claimed a later epoch."""
        self._standing.note_fence(superseded_by(self.epoch, epoch))
        self._standing.knows_of_fence = True

    @property
    def _is_idle(self) -> bool:
        return not self._publications.unfinished and all(each._is_closed for each in self._standing.streams)

    async def _free(self, *, with_groups: bool) -> None:
        """Gives back the run's copies of the weights. It must be fenced or closed on all ranks.

        The ranks' process groups can go too, unless a stream may still be read over them.
        """

        def free() -> None:
            with self._publishing:
                wait_on(self._loop, self._publications.await_written())
                if self._refiller:
                    self._refiller.close()
                self._publisher.close()
                self._is_freed = True
                if with_groups:
                    self._publisher.chore_group.close()
                    self._process_group.close()

        await threads.run(free)

    async def _close(self, *, patient: bool = True) -> None:
        """Ends the run once its last version is written, and raises any refusal that no call has raised.

        If `patient`, it first waits until the fleet has served or refused the open versions.
        """
        async with self._closing:
            if self._is_closed:
                return
            await asyncio.gather(*(stream.close() for stream in self._standing.streams))
            try:
                await self._finish_publishing(patient=patient)
                self._standing.check_refusals()
            finally:
                self._is_closed = True
                await self._free(with_groups=patient)
                await self._standing.close()

    async def _finish_publishing(self, *, patient: bool) -> None:
        try:
            if patient and self._process_group.rank == 0 and await self._expects_verdict():
                await self._publications.await_verdicts(self._fleet.spec.sync_defaults.timeout_seconds)
        finally:
            self._publications.abandon_earlier()
        await self._publications.await_written()

    async def _expects_verdict(self) -> bool:
        """A sleeping fleet judges a version only when it wakes, which may be never."""
        if not self._publications.unfinished or self._standing.knows_of_fence:
            return False
        with suppress(FleetError):
            return WEIGHTS not in (await self._api.read()).spec.asleep
        return True
