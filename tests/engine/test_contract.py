"""vLLM's driver over real vLLM."""

import asyncio
import json

from tests.engine.broadcaster import TrainerGroup, build_update_info
from tests.support.contracts.engine_contract import TIMEOUT, EngineContract
from tests.support.models.tiny_llama import build_model, probe_of


class TestRealVllm(EngineContract):
    def probe_for(self, seed):
        return probe_of(build_model(seed))

    async def send_weights(self, weight_transfer, seed):
        group, tensors = TrainerGroup(size=2), dict(build_model(seed).named_parameters())
        refusal, _ = await asyncio.gather(
            weight_transfer.join(group.init_info, TIMEOUT), asyncio.to_thread(group.join)
        )
        assert refusal is None
        await asyncio.gather(
            weight_transfer.receive(json.dumps(build_update_info(tensors)).encode(), TIMEOUT),
            asyncio.to_thread(group.broadcast, tensors.values()),
        )
