"""vLLM's driver over the simulated engine."""

import json

import pytest

from tests.support.contracts.engine_contract import TIMEOUT, EngineContract
from tests.support.models import toy_serving

pytestmark = pytest.mark.virtual_time


class TestSimulatedEngine(EngineContract):
    @pytest.fixture
    def engine_and_adapter(self, engine, staged):
        return engine, staged  # the toy model has no layers, so any version will do as an adapter

    def probe_for(self, seed):
        return toy_serving.probe_for(seed)

    async def send_weights(self, weight_transfer, seed):
        assert await weight_transfer.join({}, TIMEOUT) is None
        await weight_transfer.receive(json.dumps({"seed": seed}).encode(), TIMEOUT)
