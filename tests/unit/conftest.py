"""Real agents and gateways over simulated engines."""

import asyncio

import pytest

from rollout_fleet.runtime import clock
from rollout_fleet.runtime.world import World
from tests.support.models.toy_weights import save_toy
from tests.support.rig import Rig
from tests.support.virtual_time import CountedThreads, VirtualClock, VirtualLoop


def is_virtual(test):
    marker = test.get_closest_marker("virtual_time")
    return marker is not None and marker.args != (False,)


def pytest_asyncio_loop_factories(item):
    if is_virtual(item):
        return {"virtual": lambda: VirtualLoop(clock.current.get())}
    return {"real": asyncio.new_event_loop}


@pytest.fixture(autouse=True)
def world(request):
    """A test marked `virtual_time` runs on a virtual clock, and so do all its fixtures."""
    chosen = World()
    if is_virtual(request.node):
        virtual = VirtualClock()
        chosen = World(clock=virtual, threads=CountedThreads(virtual))
    with chosen.entered():
        yield chosen


@pytest.fixture(autouse=True)
def short_polls(request, monkeypatch):
    """On real time, a test would spend most of it waiting for the next look at an engine or at DNS."""
    if is_virtual(request.node):
        return
    monkeypatch.setattr("rollout_fleet.agent.engine.vllm.driver._HEALTH_INTERVAL", 0.1)
    monkeypatch.setattr("rollout_fleet.gateway.routing.pool._DISCOVERY_SECONDS", 0.05)
    monkeypatch.setattr("rollout_fleet.runtime.http.feed._RETRY_SECONDS", 0.05)


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path) as rig:
        yield rig


@pytest.fixture
async def replica(rig):
    return await rig.add_replica()


@pytest.fixture
async def fleet(rig, replica):
    return await rig.add_gateway()


@pytest.fixture
def save_weights(rig):
    def save(seed, policy="Recompute", **fields):
        save_toy(rig.store / str(seed), seed)
        return rig.update(seed, policy, **fields)

    return save
