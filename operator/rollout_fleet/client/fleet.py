"""`AsyncFleet`, the one implementation of the client. `Fleet` runs it on a thread of its own."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Self, TypeVar, Unpack

from rollout_fleet.api import names
from rollout_fleet.api.rollout_replica import (
    RolloutReplica,
    RolloutReplicaStatus,
)
from rollout_fleet.api.version import BASE_VERSION, WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.connection.gateway import ForwardPort, GatewayClient, split_url
from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from rollout_fleet.client.connection.manifest_file import ManifestSource, load_manifests
from rollout_fleet.client.connection.readiness import START_SECONDS, can_take_weights, is_ready
from rollout_fleet.client.connection.sharing import check_shareable
from rollout_fleet.client.connection.states import CONTROL_SECONDS, States
from rollout_fleet.client.errors import Fenced, FleetError
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.publish.syncing import (
    SyncOptions,
    await_outcome,
    build_sync_spec,
    check_sync,
    post_sync,
)
from rollout_fleet.client.runs.begin import Beginning
from rollout_fleet.client.runs.pins import pinning
from rollout_fleet.client.runs.rollback import find_source, find_stored
from rollout_fleet.client.runs.run import AsyncRun, PublishOptions
from rollout_fleet.client.sampling.parameters import Sampling
from rollout_fleet.client.sampling.sampler import Sampler
from rollout_fleet.client.trainer.adapter_source import Adapter
from rollout_fleet.client.trainer.devices import to_thread_on_device
from rollout_fleet.client.trainer.weights_source import Source, Weights
from rollout_fleet.protocol import http
from rollout_fleet.protocol.hybrid import NAME_VARIABLE, URL_VARIABLE
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.runtime import threads
from rollout_fleet.trajectories.trajectory import Group, Prompt
from rollout_fleet.weights.store.writer import Contents

T = TypeVar("T")

Start = Callable[[Source | Contents, PublishOptions], tuple[AsyncRun, AsyncPublication]]


class AsyncFleet:
    """A connection to one fleet. Make one with `connect` or `ensure`."""

    def __init__(
        self, api: FleetApi | None, url: str, token: str | None, forward_port: ForwardPort | None = None
    ) -> None:
        self._optional_api = api
        self._gateway = GatewayClient(url, token, api, forward_port)
        self._sampler = Sampler(self._gateway)
        self._run: AsyncRun | None = None
        """The run that this connection samples for."""
        self._runs: list[AsyncRun] = []
        """That one, and the earlier ones that still have something to close."""
        self._process = os.getpid()
        self._reconnect: Callable[[], Coroutine[None, None, AsyncFleet]] = partial(
            AsyncFleet.connect, url=url, token=token
        )
        """Makes another connection like this one, for a forked child."""
        self._cleanup = AsyncExitStack()
        self._cleanup.push_async_callback(self._gateway.close)
        if api:
            self._cleanup.push_async_callback(api.close)

    @classmethod
    async def connect(
        cls,
        name: str | None = None,
        *,
        namespace: str | None = None,
        context: str | None = None,
        url: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Finds the fleet `name` through Kubernetes. With only `url`, it can generate, abort and reset."""
        if not name and url is None:  # a hybrid fleet's trainer is told both
            name, url = os.environ.get(NAME_VARIABLE), os.environ.get(URL_VARIABLE)
        if not name:
            if url is None:
                raise ValueError("Give the fleet's name, or its gateway's url.")
            return cls(None, url, token)
        fleet = await cls._open(name, namespace, context, url, token)
        async with AsyncExitStack() as on_error:
            await on_error.enter_async_context(fleet)
            await fleet._api.read()
            on_error.pop_all()
        return fleet

    @classmethod
    async def ensure(
        cls,
        manifest: ManifestSource,
        *,
        name: str | None = None,
        namespace: str | None = None,
        context: str | None = None,
        url: str | None = None,
        token: str | None = None,
        timeout: float | None = START_SECONDS,
    ) -> Self:
        """Creates the fleet, or shares one of that name that samples alike, and waits until it is ready."""
        wanted, companions = load_manifests(manifest, name)
        name = wanted["metadata"]["name"]
        fleet = await cls._open(name, namespace or wanted["metadata"].get("namespace"), context, url, token)
        async with AsyncExitStack() as on_error:
            await on_error.enter_async_context(fleet)
            assert isinstance(fleet._api, KubernetesFleetApi)
            await fleet._api.create_if_absent(wanted, companions)
            check_shareable(await fleet._api.read(), wanted["spec"])
            await fleet._api.until(is_ready, timeout)
            on_error.pop_all()
        return fleet

    @classmethod
    async def from_api(cls, api: FleetApi, *, url: str, token: str | None = None) -> Self:
        """Connects to the fleet behind any `FleetApi`, whose gateway is at `url`. Closing it closes `api`."""
        return cls(api, url, token)

    @classmethod
    async def _open(
        cls, name: str, namespace: str | None, context: str | None, url: str | None, token: str | None
    ) -> Self:
        if url is not None:
            split_url(url)  # refuses a bad URL before anything is opened
        api = await KubernetesFleetApi.open(name, namespace, context)
        fleet = cls(
            api, url or names.endpoint(name, api.namespace), token, None if url else api.forward_gateway
        )
        fleet._reconnect = partial(cls._open, name, api.namespace, context, url, token)
        return fleet

    @property
    def url(self) -> str:
        """The gateway's address, for any OpenAI or vLLM client. It changes if the port gets forwarded."""
        return self._gateway.url

    async def begin(
        self,
        model: Weights,
        version: int = 0,
        *,
        collective: bool | None = None,
        keep: bool = False,
        probe: Probe | None = None,
        adapter: Adapter = False,
        **options: Unpack[SyncOptions],
    ) -> AsyncRun:
        """Claims a new epoch, which shuts out any earlier run, and returns once the fleet serves `model`."""
        return await self._begin(
            await to_thread_on_device(partial(Source, model, collective, adapter)),
            PublishOptions(version, keep, probe, options),
        )

    async def _begin(self, model: Source | Contents, order: PublishOptions) -> AsyncRun:
        start = await self._await_start(order)
        return await self._adopt(*await to_thread_on_device(partial(start, model, order)))

    async def _await_start(self, order: PublishOptions) -> Start:
        order.check()
        beginning = Beginning(self._api, self._gateway)
        try:
            self._check_refusals()
        except Fenced:
            pass  # beginning anew is the cure
        except Exception as refusal:
            return partial(beginning.start, refusal)  # which raises it on all ranks
        return partial(beginning.start, await beginning.await_fleet())

    async def _adopt(self, run: AsyncRun, first: AsyncPublication) -> AsyncRun:
        """Makes `run` this connection's run, and returns it once the fleet serves its first version."""
        earlier = self._runs
        self._leave_run(run.epoch)
        self._runs = [*(each for each in self._runs if not each._is_idle), run]
        run._start()
        try:
            first._awaited = True
            for each in earlier:
                await each._free(with_groups=each._is_idle)
            await first.wait()
        except Exception:
            await run._close(patient=False)
            raise
        # Only now, or other threads would wait to sample from a first version that may be refused.
        if run is self._runs[-1]:
            self._run = run
        return run

    def _leave_run(self, epoch: int) -> None:
        """This connection has claimed `epoch`, so it goes on sampling although its run is over."""
        if self._run:
            self._run._give_way(epoch)
        self._run = None

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        group_size: int = 1,
        timeout: float | None = None,
        **sampling: Unpack[Sampling],
    ) -> list[Group]:
        """Returns one group for each prompt, in order. Each sample is a request of its own.

        After `begin`, the samples come from the version that the run published last, or a later one.
        """
        run = self._run
        groups = await self._sample(partial(self._sampler.generate, prompts, group_size, timeout, sampling))
        if run:
            run._standing.check_samples(each for group in groups for each in group)
        return groups

    async def _sample(self, work: Callable[[WeightVersion], Awaitable[T]]) -> T:
        """Gives `work` the oldest version that it may sample from."""
        self._check_process()
        if self._run is None or self._run._is_closed:
            return await work(BASE_VERSION)
        return await self._run._standing.sample(work, self._gateway)

    async def pause(self, policy: str | None = None, *, timeout: float | None = CONTROL_SECONDS) -> None:
        """Returns once running requests are aborted, drained or frozen. A `policy` becomes the fleet's."""
        await self._states(timeout).pause(policy)

    async def resume(self, *, timeout: float | None = CONTROL_SECONDS) -> None:
        await self._states(timeout).resume()

    async def sleep(
        self, level: int | None = None, *, policy: str | None = None, timeout: float | None = CONTROL_SECONDS
    ) -> None:
        """Returns once every engine has freed its GPU memory. A `level` or a `policy` becomes the fleet's."""
        await self._states(timeout).sleep(level, policy)

    async def wake(
        self, tags: Iterable[str] | None = None, *, timeout: float | None = CONTROL_SECONDS
    ) -> None:
        """Returns once the engines have proven the target. With `tags=["weights"]`, the cache stays freed."""
        if self._run:
            await self._run._await_posting()  # so that the engines need not load the version before it
        await self._states(timeout).wake(tags)

    async def abort(self) -> None:
        """Ends every running request with its partial tokens. New requests are still served."""
        self._check_refusals()
        await self._gateway.post(http.ABORT_PATH, {})

    async def reset_prefix_cache(self) -> None:
        """No later request reads KV from before this call."""
        self._check_refusals()
        await self._gateway.post(http.RESET_CACHE_PATH, {})

    async def rollback(
        self, version: int, *, epoch: int | None = None, **options: Unpack[SyncOptions]
    ) -> WeightVersion:
        """Serves an earlier version again, in a new epoch that fences the trainer. Returns its new name."""
        check_sync(version, options)
        fleet = await self._api.read()
        source = find_source(await self._api.read_targets(), fleet.spec.weight_store, version, epoch)
        return await self._serve_again(fleet, source, version, options)

    async def pin(
        self, version: int, *, epoch: int | None = None, **options: Unpack[SyncOptions]
    ) -> WeightVersion:
        """Serves a version that any fleet's run left in the store. Returns its name here, in a new epoch."""
        check_sync(version, options)
        fleet = await self._api.until(can_take_weights, START_SECONDS)
        source = await threads.run(find_stored, fleet.spec.weight_store, version, epoch)
        return await self._serve_again(fleet, source, version, options)

    async def _serve_again(
        self, fleet: RolloutReplica, source: SyncSource, version: int, options: SyncOptions
    ) -> WeightVersion:
        api = self._api
        async with pinning(api, fleet, source):
            renamed = WeightVersion(await api.claim_epoch(), version)
            self._leave_run(renamed.epoch)
            spec = build_sync_spec(api.name, renamed, source, options)
            await await_outcome(api, await post_sync(api, fleet, spec))
        return renamed

    async def scale(self, replicas: int, *, wait: bool = True, timeout: float | None = START_SECONDS) -> None:
        def is_scaled(fleet: RolloutReplica) -> bool:
            holding = fleet.status.condition("HoldingWeights")
            if holding and holding.reason == "NoSuccessor":
                raise FleetError(holding.message)
            return fleet.status.replicas == fleet.spec.replicas and (
                not fleet.spec.replicas or is_ready(fleet)
            )

        self._check_refusals()
        await self._api.patch_spec(replicas=replicas)
        if wait:
            await self._api.until(is_scaled, timeout)

    async def status(self) -> RolloutReplicaStatus:
        return (await self._api.read()).status

    async def close(self) -> None:
        """Waits until the last version is served, and raises any refusal that no other call has raised.

        The fleet itself goes on running.
        """
        await self.__aexit__(None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._process == os.getpid():  # what a forked child inherits is still its parent's
            async with self._cleanup:
                await self._close_runs(patient=error_type not in (KeyboardInterrupt, asyncio.CancelledError))

    async def _close_runs(self, *, patient: bool) -> None:
        async with AsyncExitStack() as closing:
            for run in self._runs:
                closing.push_async_callback(run._close, patient=patient)

    def _states(self, timeout: float | None) -> States:
        self._check_refusals()
        return States(self._api, timeout)

    def _check_refusals(self) -> None:
        self._check_process()
        if self._run:
            self._run._check_refusals()

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise FleetError("This AsyncFleet belongs to the parent process. Connect again after the fork.")

    @property
    def _api(self) -> FleetApi:
        self._check_process()
        if self._optional_api is None:
            raise FleetError("This call goes through Kubernetes. Give connect() the fleet's name as well.")
        return self._optional_api

    _resources = _api
    _kubernetes = property(lambda self: self._optional_api)
