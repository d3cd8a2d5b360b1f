"""Tells when a run has lost its fleet: to a later epoch, or because the fleet was deleted."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import Fenced, FleetError

log = logging.getLogger("rollout_fleet")

_RETRY_SECONDS = 30
_DELETED = "This run's fleet was deleted. Make it again, and call begin() anew."


def fenced_error(fleet: RolloutReplica | None, uid: str, epoch: int) -> Fenced | None:
    """Returns the error for a run that began on the fleet with this `uid`, if the run is fenced.

    `fleet` is what now has that fleet's name, or None if nothing has.
    """
    if fleet is None or fleet.metadata.deletion_timestamp:
        return Fenced(_DELETED)
    if fleet.metadata.uid != uid:
        return Fenced(f"Fleet {fleet.metadata.name} was deleted and made again. Call begin() anew.")
    return superseded_by(epoch, fleet.epoch) if fleet.epoch > epoch else None


def superseded_by(epoch: int, later: int) -> Fenced:
    return Fenced(f"This run has epoch {epoch}, but the fleet has moved on to epoch {later}.")


async def watch_until_fenced(
    api: FleetApi,
    uid: str,
    epoch: int,
    on_change: Callable[[RolloutReplica], None] = lambda _: None,
) -> Fenced:
    """Watches the fleet until the run is fenced, and passes each state until then to `on_change`.

    A watch that fails is started again, since sampling must outlive the control plane.
    """
    while True:
        try:
            async with aclosing(api.watch()) as changes:
                async for fleet in changes:
                    if fence := fenced_error(fleet, uid, epoch):
                        return fence
                    on_change(fleet)
            return Fenced(_DELETED)
        except FleetError as error:
            log.warning("Could not watch fleet %s: %s", api.name, error)
            await asyncio.sleep(_RETRY_SECONDS)
