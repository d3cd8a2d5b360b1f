"""Keeps the run that wrote a version from deleting it while another fleet is pinned to it.

A pin is recorded in two places, since neither reaches every trainer. An annotation on the pinned fleet
reaches those in its namespace, even when the pin comes from a laptop that cannot mount the store. A file in
the store reaches those in other namespaces and clusters, which can share a bucket.
"""

import logging
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager

import msgspec

from rollout_fleet.api.meta import PINS_ANNOTATION
from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.runs.rollback import check_present
from rollout_fleet.runtime import threads
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.store.claims import add_pin, remove_pin
from rollout_fleet.weights.store.paths import open_store, version_at

log = logging.getLogger("rollout_fleet")

_Change = Callable[[Folder, WeightVersion, str], None]


def pinned_uris(fleet: RolloutReplica) -> list[str]:
    try:
        return msgspec.json.decode(fleet.metadata.annotations.get(PINS_ANNOTATION, "[]"), type=list[str])
    except (msgspec.DecodeError, RecursionError):
        return []


@asynccontextmanager
async def pinning(api: FleetApi, fleet: RolloutReplica, source: SyncSource) -> AsyncIterator[None]:
    """Checks that the weights are there, and pins them. The block is to make the fleet serve them.

    The earlier pins are released only if the block succeeds, since the fleet otherwise still needs them.
    """
    wanted = [source.uri] if source.uri else []
    earlier = [uri for uri in pinned_uris(fleet) if uri not in wanted]
    has_access = await threads.run(check_present, source, fleet.spec.weight_store)

    async def record(uris: list[str], change: _Change, changed: Iterable[str]) -> None:
        await api.annotate({PINS_ANNOTATION: msgspec.json.encode(uris).decode() if uris else None})
        if has_access:
            await threads.run(_change_store, fleet, change, changed)

    await record([*earlier, *wanted], add_pin, wanted)
    yield
    if earlier:
        await record(wanted, remove_pin, earlier)


def _change_store(fleet: RolloutReplica, change: _Change, uris: Iterable[str]) -> None:
    assert fleet.spec.weight_store
    try:
        store = open_store(fleet.spec.weight_store.uri)
        for version in filter(None, (version_at(store, uri) for uri in uris)):
            change(store, version, fleet.metadata.uid)
    except OSError as error:
        log.warning("Only trainers in this namespace know of the pin, since the store refused it: %s", error)
