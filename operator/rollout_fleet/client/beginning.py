"""Starts a run: forms the team, finds where versions go, and claims an epoch."""

import asyncio
import logging
from functools import partial

import msgspec

from rollout_fleet.api.rollout_replica import WEIGHTS, RolloutReplica
from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.gateway import GatewayClient
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.outlets import GatewayOutlet, StoreOutlet
from rollout_fleet.client.publication import AsyncPublication
from rollout_fleet.client.publisher import Publisher
from rollout_fleet.client.readiness import START_SECONDS, can_take_weights
from rollout_fleet.client.resources import FleetResources
from rollout_fleet.client.run import AsyncRun, PublishOrder
from rollout_fleet.client.sampler import Sampler
from rollout_fleet.client.weights_source import Source
from rollout_fleet.protocol.http import DTYPES_PATH
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.places import open_store
from rollout_fleet.weights.store import Contents, reserve_epoch
from rollout_fleet.weights.team import Team

log = logging.getLogger("rollout_fleet")

_DTYPES_SECONDS = 30


class Beginning:
    """`await_fleet` runs on the event loop. `start` then blocks, as publishing does."""

    def __init__(self, resources: FleetResources, gateway: GatewayClient) -> None:
        self._resources = resources
        self._gateway = gateway
        self._loop = asyncio.get_running_loop()

    async def await_fleet(self) -> RolloutReplica | Exception:
        """A sync's time runs from its creation, and a model may take longer than that to load."""
        try:
            return await self._resources.until(can_take_weights, START_SECONDS)
        except (FleetError, TimeoutError) as error:
            return error  # it is raised once the other ranks can hear of it

    def start(
        self, found: RolloutReplica | Exception, model: Source | Contents, order: PublishOrder
    ) -> tuple[AsyncRun, AsyncPublication]:
        """`Contents` are written as they are, with no copy."""
        team = _form_team(is_collective=isinstance(model, Source) and model.is_collective)
        fleet, store = team.settle(lambda: self._check(found, order))
        outlet = StoreOutlet(store) if store else GatewayOutlet(self._gateway, partial(wait_on, self._loop))
        dtypes = team.lead(lambda: wait_on(self._loop, self._ask_dtypes()), dict[str, str])
        publisher = Publisher(outlet, team, dtypes)
        contents = publisher.copy(model, order.probe) if isinstance(model, Source) else model
        epoch = team.lead(lambda: wait_on(self._loop, self._claim(fleet, store)), int)
        run = AsyncRun(
            self._resources,
            fleet,
            epoch,
            int(order.number),
            publisher,
            team,
            self._loop,
            Sampler(self._gateway),
        )
        return run, wait_on(self._loop, run._submit(contents, order))

    def _check(
        self, found: RolloutReplica | Exception, order: PublishOrder
    ) -> tuple[RolloutReplica, Folder | None]:
        if isinstance(found, Exception):
            raise found
        order.check(found)
        if WEIGHTS in found.spec.asleep:
            raise FleetError(
                f"Fleet {found.metadata.name} is asleep, so it can take no weights. Call wake() first."
            )
        try:
            return found, open_store(found.spec.weight_store.uri) if found.spec.weight_store else None
        except OSError as error:
            raise _unusable(found, error) from error

    async def _ask_dtypes(self) -> dict[str, str]:
        try:
            async with asyncio.timeout(_DTYPES_SECONDS):
                return msgspec.json.decode(await self._gateway.call("GET", DTYPES_PATH), type=dict[str, str])
        except (FleetError, TimeoutError) as error:
            log.warning(
                "This run publishes tensors uncast, as the gateway did not tell its dtypes: %r", error
            )
            return {}

    async def _claim(self, fleet: RolloutReplica, store: Folder | None) -> int:
        try:
            if store is None:
                return await self._resources.claim_epoch()
            return await self._resources.claim_epoch(
                lambda lowest: asyncio.to_thread(reserve_epoch, store, lowest)
            )
        except OSError as error:
            raise _unusable(fleet, error) from error


def _form_team(*, is_collective: bool) -> Team:
    if not is_collective:
        return Team()
    from rollout_fleet.client.ranks import Ranks

    return Ranks()


def _unusable(fleet: RolloutReplica, error: OSError) -> FleetError:
    store = fleet.spec.weight_store
    assert store
    if store.mount_path:
        return FleetError(
            f"Mount the claim {store.claim_name} at {store.mount_path}, writable by this user. ({error})"
        )
    return FleetError(f"Cannot write to {store.uri}. Check this process's credentials for it. ({error})")
