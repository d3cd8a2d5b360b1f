"""Tells when a run is fenced, which means that it may no longer change its fleet.

A run is fenced once a later epoch is claimed, or once its fleet is deleted.
"""

import logging
import math
from collections.abc import Callable
from contextlib import aclosing

from rollout_fleet.api.rollout_replica import RolloutReplica
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import Fenced, FleetError
from rollout_fleet.runtime.retry import retry

log = logging.getLogger("rollout_fleet")

_RETRY_SECONDS = 30
_DELETED = "This run's fleet was deleted. Make it again, and call begin() anew."


def fenced_error(fleet: RolloutReplica | None, uid: str, epoch: int) -> Fenced | None:
    """Returns the error for a run that began on the fleet with this `uid`, or None if it is not fenced.

    `fleet` is what now has that fleet's name, or None if nothing has.
    """
    if fleet is None or fleet.metadata.deletion_timestamp:
        return Fenced(_DELETED)
    if fleet.metadata.uid != uid:
        return Fenced(f"Fleet {fleet.metadata.name} was deleted and made again. Call begin() anew.")
    return superseded_by(epoch, fleet.epoch) if fleet.epoch > epoch else None


def superseded_by(epoch: int, later_epoch: int) -> Fenced:
    """Returns the error for a run whose epoch a later one has replaced."""
    return Fenced(f"This run has epoch {epoch}, but the fleet has moved on to epoch {later_epoch}.")


async def watch_until_fenced(
    api: FleetApi, uid: str, epoch: int, on_change: Callable[[RolloutReplica], None] = lambda _: None
) -> Fenced:
    """Returns the run's error once it is fenced, and passes each state of the fleet before to `on_change`.

    A watch that fails is started again, since sampling must outlive the control plane.
    """

    async def watch() -> Fenced:
        try:
            async with aclosing(api.watch()) as changes:
                async for fleet in changes:
                    if fenced := fenced_error(fleet, uid, epoch):
                        return fenced
                    on_change(fleet)
        except FleetError as error:
            log.warning("Could not watch fleet %s: %s", api.name, error)
            raise
        return Fenced(_DELETED)

    return await retry(watch, on=FleetError, within=math.inf, pause=_RETRY_SECONDS)
