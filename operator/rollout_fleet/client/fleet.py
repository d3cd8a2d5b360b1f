"""`AsyncFleet`, the one implementation of the client. `Fleet` runs it on a thread of its own."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Self, Unpack

from rollout_fleet.api import names
from rollout_fleet.api.rollout_replica import (
    RolloutReplica,
    RolloutReplicaStatus,
)
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.adapter_source import Adapter
from rollout_fleet.client.beginning import Beginning
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.gateway import GatewayClient
from rollout_fleet.client.manifest_file import ManifestSource, load_manifest
from rollout_fleet.client.publication import AsyncPublication
from rollout_fleet.client.readiness import START_SECONDS, can_take_weights, is_ready
from rollout_fleet.client.resources import FleetResources
from rollout_fleet.client.rollback import check_present, find_source, find_stored
from rollout_fleet.client.run import AsyncRun, PublishOrder
from rollout_fleet.client.sampler import Sampler
from rollout_fleet.client.sampling import Sampling
from rollout_fleet.client.states import CONTROL_SECONDS, States
from rollout_fleet.client.syncing import SyncOptions, await_sync, build_sync_spec, check_sync
from rollout_fleet.client.weights_source import Source, Weights
from rollout_fleet.protocol import http
from rollout_fleet.protocol.hybrid import NAME_VARIABLE, URL_VARIABLE
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.trajectories.trajectory import Group, Prompt
from rollout_fleet.weights.store import Contents

Start = Callable[[Source | Contents, PublishOrder], tuple[AsyncRun, AsyncPublication]]


class AsyncFleet:
    """A connection to one fleet. Make one with `connect` or `ensure`."""

    def __init__(
        self, resources: FleetResources | None, url: str, token: str | None, *, may_forward: bool = False
    ) -> None:
        token = token or os.environ.get(http.TOKEN_VARIABLE, "").strip()
        self._kubernetes = resources
        forward = resources.forward_gateway if resources and may_forward else None
        self._gateway = GatewayClient(url, token, resources.token if resources else None, forward)
        self._sampler = Sampler(self._gateway)
        self._run: AsyncRun | None = None
        self._cleanup = AsyncExitStack()
        self._cleanup.push_async_callback(self._gateway.close)
        if resources:
            self._cleanup.push_async_callback(resources.close)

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
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError(f"The URL must start with http:// or https://, but it is {url!r}.")
        if not name:
            if url is None:
                raise ValueError("Give the fleet's name, or its gateway's url.")
            return cls(None, url, token)
        fleet = await cls._open(name, namespace, context, url, token)
        async with AsyncExitStack() as on_error:
            await on_error.enter_async_context(fleet)
            await fleet._resources.read()
            on_error.pop_all()
        return fleet

    @classmethod
    async def ensure(
        cls,
        manifest: ManifestSource,
        *,
        namespace: str | None = None,
        context: str | None = None,
        url: str | None = None,
        token: str | None = None,
        timeout: float | None = START_SECONDS,
    ) -> Self:
        """Creates the fleet, or shares the one of that name as it is, and waits until it is ready."""
        wanted = load_manifest(manifest)
        name, model = wanted["metadata"]["name"], wanted["spec"]["model"]
        fleet = await cls._open(name, namespace or wanted["metadata"].get("namespace"), context, url, token)
        async with AsyncExitStack() as on_error:
            await on_error.enter_async_context(fleet)
            await fleet._resources.create_if_absent(wanted)
            if (running := (await fleet._resources.read()).spec.model) != model:
                raise FleetError(f"Fleet {name} already runs {running}, not {model}. Choose another name.")
            await fleet._resources.until(is_ready, timeout)
            on_error.pop_all()
        return fleet

    @classmethod
    async def _open(
        cls, name: str, namespace: str | None, context: str | None, url: str | None, token: str | None
    ) -> Self:
        resources = await FleetResources.open(name, namespace, context)
        return cls(
            resources, url or names.endpoint(name, resources.namespace), token, may_forward=url is None
        )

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
            await asyncio.to_thread(Source, model, collective, adapter),
            PublishOrder(version, keep, probe, options),
        )

    async def _begin(self, model: Source | Contents, order: PublishOrder) -> AsyncRun:
        start = await self._await_start(order)
        return await self._adopt(*await asyncio.to_thread(start, model, order))

    async def _await_start(self, order: PublishOrder) -> Start:
        order.check()
        beginning = Beginning(self._resources, self._gateway)
        return partial(beginning.start, await beginning.await_fleet())

    async def _adopt(self, run: AsyncRun, first: AsyncPublication) -> AsyncRun:
        self._cleanup.push_async_callback(run._close)
        self._run = run
        await first.wait()
        return run

    async def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        group_size: int = 1,
        timeout: float | None = None,
        **sampling: Unpack[Sampling],
    ) -> list[Group]:
        """Returns one group for each prompt, in order. Each sample is a request of its own."""
        return await self._sampler.generate(prompts, group_size, timeout, sampling)

    async def pause(self, policy: str | None = None, *, timeout: float | None = CONTROL_SECONDS) -> None:
        """Returns once running requests are aborted, drained or frozen. A `policy` becomes the fleet's."""
        await States(self._resources, timeout).pause(policy)

    async def resume(self, *, timeout: float | None = CONTROL_SECONDS) -> None:
        await States(self._resources, timeout).resume()

    async def sleep(
        self, level: int | None = None, *, policy: str | None = None, timeout: float | None = CONTROL_SECONDS
    ) -> None:
        """Returns once every engine has freed its GPU memory. A `level` or a `policy` becomes the fleet's."""
        await States(self._resources, timeout).sleep(level, policy)

    async def wake(
        self, tags: Iterable[str] | None = None, *, timeout: float | None = CONTROL_SECONDS
    ) -> None:
        """Returns once the engines have proven the target. With `tags=["weights"]`, the cache stays freed."""
        if self._run:
            await self._run._await_posting()  # so that the engines need not load the version before it
        await States(self._resources, timeout).wake(tags)

    async def abort(self) -> None:
        """Ends every running request with its partial tokens. New requests are still served."""
        await self._gateway.post(http.ABORT_PATH, {})

    async def reset_prefix_cache(self) -> None:
        """No later request reads KV from before this call."""
        await self._gateway.post(http.RESET_CACHE_PATH, {})

    async def rollback(
        self, version: int, *, epoch: int | None = None, **options: Unpack[SyncOptions]
    ) -> WeightVersion:
        """Serves an earlier version again, in a new epoch that fences the trainer. Returns its new name."""
        check_sync(version, options)
        fleet = await self._resources.read()
        source = find_source(await self._resources.ledger(), fleet.spec.weight_store, version, epoch)
        return await self._serve_again(fleet, source, version, options)

    async def pin(
        self, version: int, *, epoch: int | None = None, **options: Unpack[SyncOptions]
    ) -> WeightVersion:
        """Serves a version that any fleet's run left in the store. Returns its name here, in a new epoch."""
        check_sync(version, options)
        fleet = await self._resources.until(can_take_weights, START_SECONDS)
        source = await asyncio.to_thread(find_stored, fleet.spec.weight_store, version, epoch)
        return await self._serve_again(fleet, source, version, options)

    async def _serve_again(
        self, fleet: RolloutReplica, source: SyncSource, version: int, options: SyncOptions
    ) -> WeightVersion:
        resources = self._resources
        await asyncio.to_thread(check_present, source, fleet.spec.weight_store)
        renamed = WeightVersion(await resources.claim_epoch(), version)
        spec = build_sync_spec(resources.name, renamed, source, options)
        await await_sync(resources, await resources.post_sync(fleet, spec))
        return renamed

    async def scale(self, replicas: int, *, wait: bool = True, timeout: float | None = START_SECONDS) -> None:
        def is_scaled(fleet: RolloutReplica) -> bool:
            return fleet.status.replicas == fleet.spec.replicas and (
                not fleet.spec.replicas or is_ready(fleet)
            )

        await self._resources.patch_spec(replicas=replicas)
        if wait:
            await self._resources.until(is_scaled, timeout)

    async def status(self) -> RolloutReplicaStatus:
        return (await self._resources.read()).status

    async def close(self) -> None:
        """Waits until published weights are written and posted. The fleet itself goes on running."""
        await self._cleanup.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def _resources(self) -> FleetResources:
        if self._kubernetes is None:
            raise FleetError("This call goes through Kubernetes. Give connect() the fleet's name as well.")
        return self._kubernetes
