"""`shared_rollouts`: one rollout stream that many trainer ranks draw on."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self, Unpack

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.rollouts.groups import SAMPLE_SECONDS, EpisodeFunction, Keep, Recipe, Reward
from rollout_fleet.client.rollouts.source import Prompts
from rollout_fleet.client.sampling import Sampling
from rollout_fleet.integrations.ray.actor_desk import ActorDesk
from rollout_fleet.integrations.ray.stream_actor import Plan, StreamActor
from rollout_fleet.trajectories.queue import arguments, reader
from rollout_fleet.trajectories.queue.batch import Batch
from rollout_fleet.trajectories.queue.connection import LEASE_SECONDS, Connection
from rollout_fleet.trajectories.queue.handle import TrajectoryQueue
from rollout_fleet.trajectories.queue.ledger import partitions
from rollout_fleet.trajectories.queue.messages import QueueStats
from rollout_fleet.trajectories.queue.samplers import Balanced, WholeGroups

TASK = "train"
_FIELDS = (*TrajectoryQueue.TRAJECTORY_FIELDS, "reward")
_SUPPLY_SECONDS = 1
"""A rank that waits for the stream looks this often for a batch that another has put back."""


class SharedRollouts:
    """Made by `shared_rollouts`. It can be pickled, to give another process the same stream."""

    def __init__(self, desk: ActorDesk, lease_seconds: float) -> None:
        self._desk = desk
        self._queue = TrajectoryQueue._over(Connection(desk, None, lease_seconds))
        self._max_staleness: int | None = desk.call("max_staleness")

    def get(
        self,
        size: int,
        *,
        version: WeightVersion,
        sampler: Balanced | None = None,
        holding: Iterable[Batch] | None = None,
        timeout: float | None = None,
    ) -> Batch | None:
        """Leases `size` whole groups that no other rank has. `version` is the last one that was published.

        Returns None once every prompt has been handed over.
        """
        if not isinstance(version, WeightVersion):
            raise TypeError(
                f"version must be publication.version or WeightVersion(run.epoch, step), not {version!r:.80}."
            )
        if not (sampler is None or (isinstance(sampler, Balanced) and sampler.groups)):
            raise ValueError(
                "A stream hands over whole groups, so give Balanced(..., groups=True) or no sampler."
            )
        connection = self._queue._connection
        deadline = time.monotonic() + arguments.seconds("timeout", timeout)
        ask = self._queue._build_ask(
            TASK, _FIELDS, size, None, sampler or WholeGroups(), version, self._max_staleness, holding
        )

        def seconds_left() -> float:
            return max(0, deadline - time.monotonic())

        while self._desk.call("supply", ask, version, min(_SUPPLY_SECONDS, seconds_left())):
            with contextlib.suppress(TimeoutError):
                return reader.read(connection, ask, None, 0)
            if not seconds_left():
                raise TimeoutError(f"The stream had no batch of {size} groups in {timeout:g} s.")
        return reader.read(connection, ask, None, seconds_left())

    def stats(self) -> QueueStats:
        return self._queue.stats()

    def close(self, *, delete: bool = False) -> None:
        """Releases this rank's batches. `delete` also ends the stream for all, and removes its files."""
        self._queue.close(delete=delete)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def shared_rollouts(
    name: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    fleet: str | Mapping[str, Any] | None = None,
    prompts: Prompts | Callable[[], Prompts] | None = None,
    group_size: int = 1,
    max_staleness: int | None = 1,
    reward: Reward | None = None,
    keep: Keep | None = None,
    episode: EpisodeFunction | None = None,
    timeout: float | None = SAMPLE_SECONDS,
    lease_seconds: float = LEASE_SECONDS,
    **sampling: Unpack[Sampling],
) -> SharedRollouts:
    """The cluster's stream of that name. If there is none, it starts on this machine, over `folder`.

    `fleet` is a fleet's name, or the arguments of `Fleet.connect`. The rest are those of `Run.rollouts`.
    """
    name = "stream/" + arguments.name("A stream's name", name)
    lease_seconds = arguments.lease_seconds(lease_seconds)
    if folder is None and fleet is None and prompts is None:
        return SharedRollouts(ActorDesk.find(name, StreamActor, None), lease_seconds)
    if folder is None or prompts is None or not isinstance(fleet, str | Mapping):
        raise TypeError(
            "Give a name alone, or also a folder, prompts and a fleet: its name, or a dict for Fleet.connect."
        )
    if isinstance(prompts, Iterator | str | Mapping):
        raise TypeError(
            "The actor reads the prompts again if it restarts. Give a list, or a function that makes them."
        )
    plan = Plan(
        {"name": fleet} if isinstance(fleet, str) else dict(fleet),
        prompts,
        Recipe(group_size, sampling, reward, keep, episode, timeout),
        None if max_staleness is None else arguments.count("max_staleness", max_staleness, 0),
    )
    desk = ActorDesk.find(name, StreamActor, folder, plan)
    desk.run(partitions.configure, arguments.build_settings(None, None, None, TASK))
    return SharedRollouts(desk, lease_seconds)
