"""Rollout Fleet: vLLM fleets on Kubernetes whose weights follow a trainer.

Names are imported on first use, so that the plugin loads in a stock vLLM image, which lacks the client's
dependencies.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollout_fleet.api.version import WeightVersion
    from rollout_fleet.client.blocking import Fleet, Publication, Rollouts, Run
    from rollout_fleet.client.errors import Fenced, FleetError, SyncFailed, Unavailable
    from rollout_fleet.client.fleet import AsyncFleet
    from rollout_fleet.client.publish.direct import DirectTransfer
    from rollout_fleet.client.publish.publication import AsyncPublication
    from rollout_fleet.client.rollouts.episode import Episode
    from rollout_fleet.client.rollouts.stream import AsyncRollouts
    from rollout_fleet.client.runs.run import AsyncRun
    from rollout_fleet.protocol.probe import Probe
    from rollout_fleet.queue.batch import Batch
    from rollout_fleet.queue.errors import LeaseLost, QueueError, RowsLost
    from rollout_fleet.queue.handle import TrajectoryQueue
    from rollout_fleet.queue.samplers import Balanced, WholeGroups
    from rollout_fleet.trajectories.trajectory import Group, Trajectory, to_tensors

__all__ = [
    "AsyncFleet",
    "AsyncPublication",
    "AsyncRollouts",
    "AsyncRun",
    "Balanced",
    "Batch",
    "DirectTransfer",
    "Episode",
    "Fenced",
    "Fleet",
    "FleetError",
    "Group",
    "LeaseLost",
    "Probe",
    "Publication",
    "QueueError",
    "Rollouts",
    "RowsLost",
    "Run",
    "SyncFailed",
    "Trajectory",
    "TrajectoryQueue",
    "Unavailable",
    "WeightVersion",
    "WholeGroups",
    "to_tensors",
]

_MODULES = {
    "api.version": ("WeightVersion",),
    "client.blocking": ("Fleet", "Publication", "Rollouts", "Run"),
    "client.publish.direct": ("DirectTransfer",),
    "client.errors": ("Fenced", "FleetError", "SyncFailed", "Unavailable"),
    "client.fleet": ("AsyncFleet",),
    "client.publish.publication": ("AsyncPublication",),
    "client.rollouts.episode": ("Episode",),
    "client.rollouts.stream": ("AsyncRollouts",),
    "client.run": ("AsyncRun",),
    "protocol.probe": ("Probe",),
    "queue.batch": ("Batch",),
    "queue.errors": ("LeaseLost", "QueueError", "RowsLost"),
    "queue.handle": ("TrajectoryQueue",),
    "queue.samplers": ("Balanced", "WholeGroups"),
    "trajectories.trajectory": ("Group", "Trajectory", "to_tensors"),
}


def __getattr__(name: str) -> object:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
