"""Starts a run: forms the team, finds where versions go, has the first one checked, and claims an epoch."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from rollout_fleet.api.rollout_replica import WEIGHTS, RolloutReplica
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.connection.gateway import GatewayClient
from rollout_fleet.client.connection.readiness import START_SECONDS, can_take_weights
from rollout_fleet.client.errors import FleetError, SyncFailed
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.publish.publisher import Publisher
from rollout_fleet.client.publish.targets import GatewayTarget, StoreTarget
from rollout_fleet.client.runs.default_probe import make_probe
from rollout_fleet.client.runs.preflight import ask_dtypes, ask_verdict, comparing_ranks, outline
from rollout_fleet.client.runs.run import AsyncRun, PublishOptions
from rollout_fleet.client.sampling.sampler import Sampler
from rollout_fleet.client.trainer.weights_source import Source
from rollout_fleet.runtime import threads
from rollout_fleet.weights.checks.verdict import FitVerdict
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.manifest import FORMAT
from rollout_fleet.weights.store.claims import Claim, reserve_epoch
from rollout_fleet.weights.store.paths import open_store
from rollout_fleet.weights.store.process_group import ProcessGroup
from rollout_fleet.weights.store.writer import Contents


class Beginning:
    """`await_fleet` runs on the event loop. `start` then blocks, as publishing does."""

    def __init__(self, api: FleetApi, gateway: GatewayClient) -> None:
        self._api = api
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()

    async def await_fleet(self) -> RolloutReplica | Exception:
        """A sync's time runs from its creation, and a model may take longer than that to load."""
        try:
            return await self._api.until(can_take_weights, START_SECONDS)
        except (FleetError, TimeoutError) as error:
            return error  # it is raised once the other ranks can hear of it

    def start(
        self, found: RolloutReplica | Exception, model: Source | Contents, order: PublishOptions
    ) -> tuple[AsyncRun, AsyncPublication]:
        """`Contents` are written as they are, with no copy."""
        process_group = _make_process_group(model)
        with ExitStack() as on_error:
            on_error.callback(process_group.close)
            fleet, store = process_group.on_every_rank(lambda: self._check(found, order))
            outlet = (
                StoreTarget(store) if store else GatewayTarget(self._gateway, partial(wait_on, self._loop))
            )
            dtypes = process_group.on_rank_zero(
                lambda: wait_on(self._loop, ask_dtypes(self._gateway)), dict[str, str]
            )
            publisher = Publisher(outlet, process_group, dtypes)
            on_error.callback(publisher.chore_group.close)
            on_error.callback(publisher.close)
            contents = model if isinstance(model, Contents) else _copy(model, order, publisher, process_group)
            verdict = self._preflight(model, contents, process_group)
            # An engine whose cache sleeps cannot score a probe.
            if isinstance(model, Source) and not fleet.spec.asleep:
                contents = _with_probe(contents, model, verdict, process_group)
            epoch = process_group.on_rank_zero(
                lambda: wait_on(self._loop, self._claim(fleet, store, order)), int
            )
            on_error.pop_all()
        run = AsyncRun(
            self._api,
            fleet,
            epoch,
            int(order.number),
            publisher,
            process_group,
            self._loop,
            Sampler(self._gateway),
        )
        return run, wait_on(self._loop, run._submit(contents, order))

    def _check(
        self, found: RolloutReplica | Exception, order: PublishOptions
    ) -> tuple[RolloutReplica, Folder | None]:
        if isinstance(found, Exception):
            raise found
        order.check(found)
        if WEIGHTS in found.spec.asleep:
            raise FleetError(
                f"Fleet {found.metadata.name} is asleep, so it can take no weights. Call wake() first."
            )
        formats = found.status.manifest_formats
        if formats is not None and FORMAT not in formats:
            raise FleetError(
                f"This package writes versions in format {FORMAT}, but the replicas of fleet "
                f"{found.metadata.name} read only {formats}. Use the same release of Rollout Fleet for both, "
                "and replace any pods from before an upgrade."
            )
        try:
            return found, open_store(found.spec.weight_store.uri) if found.spec.weight_store else None
        except OSError as error:
            raise _unusable(found, error) from error

    def _preflight(
        self, model: Source | Contents, contents: Contents, process_group: ProcessGroup
    ) -> FitVerdict:
        """Raises if the fleet would refuse this version, while the run before it can still go on."""
        source = model if isinstance(model, Source) else None
        files = {**(source.config_files if source else {}), **contents.side_files}
        samples = process_group.on_every_rank(
            lambda: source.sample_base() if source and process_group.rank == 0 else {}
        )
        version = outline(contents.tensors, files, samples, process_group)
        verdict = process_group.on_rank_zero(
            lambda: wait_on(self._loop, ask_verdict(self._gateway, version)), FitVerdict
        )
        if verdict.fault:
            raise SyncFailed(f"The run was not begun (BadWeights): {verdict.fault}")
        return verdict

    async def _claim(self, fleet: RolloutReplica, store: Folder | None, order: PublishOptions) -> int:
        name = f"{fleet.metadata.namespace}/{fleet.metadata.name}"
        claim = Claim(fleet=name, first_version=int(order.number))
        try:
            if store is None:
                return await self._api.claim_epoch()
            return await self._api.claim_epoch(
                lambda lowest: threads.run(reserve_epoch, store, lowest, claim)
            )
        except OSError as error:
            raise _unusable(fleet, error) from error


def _make_process_group(model: Source | Contents) -> ProcessGroup:
    if not (isinstance(model, Source) and model.is_collective()):
        return ProcessGroup()
    from rollout_fleet.client.trainer.ranks import GlooGroup

    ranks = GlooGroup()
    ranks.find_data_groups(model)
    return ranks


def _copy(
    source: Source, order: PublishOptions, publisher: Publisher, process_group: ProcessGroup
) -> Contents:
    with comparing_ranks(source, process_group):
        return publisher.copy(source, order.probe)


def _with_probe(
    contents: Contents, source: Source, verdict: FitVerdict, process_group: ProcessGroup
) -> Contents:
    """Adds the default probe unless rank 0 gave one. Every rank runs the model, since each holds shards."""
    if process_group.on_rank_zero(lambda: contents.probe is not None, bool):
        return contents
    probe = process_group.on_every_rank(
        lambda: make_probe(source.module, verdict.probe_tokens, is_fleet_quantized=verdict.is_quantized)
    )
    return replace(contents, probe=probe)


def _unusable(fleet: RolloutReplica, error: OSError) -> FleetError:
    store = fleet.spec.weight_store
    assert store
    if store.mount_path:
        return FleetError(
            f"Mount the claim {store.claim_name} at {store.mount_path}, writable by this user. ({error})"
        )
    return FleetError(f"Cannot write to {store.uri}. Check this process's credentials for it. ({error})")
