"""Rollout Fleet: vLLM fleets on Kubernetes whose weights follow a trainer.

The imports below are the one list of public names. Type checkers follow them, but at run time each name is
imported only on first use, so that the plugin loads in a stock vLLM image, which lacks the client's
dependencies.
"""

import ast
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rollout_fleet.api.version import WeightVersion as WeightVersion
    from rollout_fleet.client.blocking import Fleet as Fleet
    from rollout_fleet.client.blocking import Publication as Publication
    from rollout_fleet.client.blocking import Rollouts as Rollouts
    from rollout_fleet.client.blocking import Run as Run
    from rollout_fleet.client.errors import Fenced as Fenced
    from rollout_fleet.client.errors import FleetError as FleetError
    from rollout_fleet.client.errors import SyncFailed as SyncFailed
    from rollout_fleet.client.errors import Unavailable as Unavailable
    from rollout_fleet.client.fleet import AsyncFleet as AsyncFleet
    from rollout_fleet.client.publish.direct import DirectTransfer as DirectTransfer
    from rollout_fleet.client.publish.publication import AsyncPublication as AsyncPublication
    from rollout_fleet.client.rollouts.episode import Episode as Episode
    from rollout_fleet.client.rollouts.stream import AsyncRollouts as AsyncRollouts
    from rollout_fleet.client.runs.run import AsyncRun as AsyncRun
    from rollout_fleet.protocol.probe import Probe as Probe
    from rollout_fleet.queue.batch import Batch as Batch
    from rollout_fleet.queue.errors import LeaseLost as LeaseLost
    from rollout_fleet.queue.errors import QueueError as QueueError
    from rollout_fleet.queue.errors import RowsLost as RowsLost
    from rollout_fleet.queue.handle import TrajectoryQueue as TrajectoryQueue
    from rollout_fleet.queue.samplers import Balanced as Balanced
    from rollout_fleet.queue.samplers import WholeGroups as WholeGroups
    from rollout_fleet.trajectories.trajectory import Group as Group
    from rollout_fleet.trajectories.trajectory import Trajectory as Trajectory
    from rollout_fleet.trajectories.trajectory import to_tensors as to_tensors
else:
    # The loader can read this file even where the package is inside a zip file or a wheel.
    _MODULE_OF = {
        name.name: node.module
        for node in ast.walk(ast.parse(__spec__.loader.get_source(__name__)))
        if isinstance(node, ast.ImportFrom) and node.module.startswith(f"{__name__}.")
        for name in node.names
    }
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_OF[name]), name)

    def __dir__() -> list[str]:
        return __all__
