"""Real vLLM on the CPU, started with the very flags that the operator gives a pod."""

from contextlib import closing
from functools import partial

import pytest

from tests.engine.vllm_process import ForkServer, running_vllm
from tests.support.models.tiny_llama import save_model
from tests.support.models.tiny_vision import save_vision_model
from tests.support.rig import Rig


@pytest.fixture(scope="session")
def fork_server(tmp_path_factory):
    with closing(ForkServer(tmp_path_factory.mktemp("fork-server"))) as server:
        yield server


@pytest.fixture(scope="session")
def start_vllm(fork_server):
    """This is `running_vllm` for engines that share one import of vLLM, which saves most of each start."""
    return partial(running_vllm, fork_server=fork_server)


@pytest.fixture(scope="session")
def vllm(start_vllm, tmp_path_factory):
    with start_vllm(tmp_path_factory.mktemp("vllm")) as engine:
        yield engine


@pytest.fixture(scope="session")
def two_ranks(start_vllm, tmp_path_factory):
    with start_vllm(tmp_path_factory.mktemp("two-ranks"), 2, family="qwen2", ships_head=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def vision(start_vllm, tmp_path_factory):
    """A step takes half a picture's tokens, so that a swap can fall inside one. It parses tool calls too."""
    folder = tmp_path_factory.mktemp("vision")
    model = save_vision_model(folder / "base")
    flags = ["--max-num-batched-tokens=32", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    with start_vllm(folder, model=model, extra_args=flags) as engine:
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
        return rig.update(seed, policy, **fields)

    return save
