"""vLLM's driver over real vLLM."""

import asyncio
import json

import pytest

from tests.engine.broadcaster import TrainerGroup, build_update_info
from tests.support.contracts.engine_contract import TIMEOUT, EngineContract, stage, take_over
from tests.support.models.tiny_llama import build_model, probe_of, with_adapter


class TestRealVllm(EngineContract):
    @pytest.fixture
    async def engine_and_adapter(self, rig, start_vllm, tmp_path):
        with start_vllm(tmp_path, lora={"maxRank": 8}) as vllm:
            replica = await rig.add_replica(vllm.url)
            adapter = await stage(replica, await rig.write(with_adapter(build_model(0), 1), 1, adapter=True))
            yield await take_over(replica), adapter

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
