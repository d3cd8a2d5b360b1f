"""vLLM's driver over the simulated engine."""

import json

import pytest

from tests.support.contracts.engine_contract import TIMEOUT, EngineContract
from tests.support.models import toy_serving

pytestmark = pytest.mark.virtual_time


class TestSimulatedEngine(EngineContract):
    def probe_for(self, seed):
        return toy_serving.probe_for(seed)

    async def send_weights(self, weight_transfer, seed):
        assert await weight_transfer.join({}, TIMEOUT) is None
        await weight_transfer.receive(json.dumps({"seed": seed}).encode(), TIMEOUT)
