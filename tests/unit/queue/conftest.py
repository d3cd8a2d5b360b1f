"""A queue in a folder, and a run over one simulated engine for the streams that write into it."""

import pytest

from rollout_fleet import TrajectoryQueue
from rollout_fleet.runtime.world import World
from tests.support.models.toy_serving import model
from tests.unit.queue.support import SkippingClock


@pytest.fixture
def queue(tmp_path):
    with TrajectoryQueue(tmp_path / "queue") as queue:
        yield queue


@pytest.fixture
def wall_clock(world):
    skipping = SkippingClock()
    with World(clock=skipping).entered():
        yield skipping


@pytest.fixture
async def replica(rig):
    return await rig.add_replica(slots=8, step_seconds=0.001)


@pytest.fixture
async def run(fleet):
    return await fleet.begin(model(0))
