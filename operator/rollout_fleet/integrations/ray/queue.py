"""`shared_queue`: a `TrajectoryQueue` whose index is in a Ray actor."""

import os
from collections.abc import Iterable

from rollout_fleet.integrations.ray.actor_backend import ActorBackend
from rollout_fleet.integrations.ray.queue_actor import QueueActor
from rollout_fleet.queue import arguments
from rollout_fleet.queue.connection import LEASE_SECONDS, Connection
from rollout_fleet.queue.handle import TrajectoryQueue
from rollout_fleet.queue.index import partitions
from rollout_fleet.queue.storage.stores import Store


def shared_queue(
    name: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    max_rows: int | None = None,
    max_bytes: int | None = None,
    free_after: str | Iterable[str] | None = None,
    lease_seconds: float = LEASE_SECONDS,
    payloads: Store | None = None,
) -> TrajectoryQueue:
    """Returns the cluster's queue of that name. If there is none, it starts one here, in `folder`."""
    settings = arguments.build_settings(payloads, max_rows, max_bytes, free_after)
    lease_seconds = arguments.lease_seconds(lease_seconds)
    backend = ActorBackend.find("queue/" + arguments.name("A queue's name", name), QueueActor, folder)
    backend.run(partitions.configure, settings)
    return TrajectoryQueue._from_connection(Connection(backend, payloads, lease_seconds))
