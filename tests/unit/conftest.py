"""Real agents and gateways over simulated engines."""

import pytest

from tests.support.models.toy_weights import save_toy
from tests.support.rig import Rig


@pytest.fixture(autouse=True)
def short_polls(monkeypatch):
    """Much of this tier's time would go to waiting for the next look at an engine or at DNS."""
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
