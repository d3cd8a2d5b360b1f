"""Real vLLM on the CPU, started with the very flags that the operator gives a pod."""

import pytest

from tests.engine.vllm_process import running_vllm
from tests.support.rig import Rig
from tests.support.tiny_llama import save_model


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("vllm")) as engine:
        yield engine


@pytest.fixture(scope="session")
def two_ranks(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("two-ranks"), 2, family="qwen2", ships_head=True) as engine:
        yield engine


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path, patience=240) as rig:
        yield rig


@pytest.fixture
async def replica(rig, vllm):
    return await rig.add_replica(vllm.url)


@pytest.fixture
async def fleet(rig, replica):
    return await rig.add_gateway()


@pytest.fixture
def save_weights(rig):
    def save(seed, policy="Recompute", **fields):
        save_model(rig.store / str(seed), seed)
        return rig.release(seed, policy, **fields)

    return save
