"""Real Ray and real vLLM, and the fleets that feed a queue."""

import asyncio

import pytest

from rollout_fleet import Fleet
from tests.engine.vllm_process import running_vllm
from tests.pipeline.services import running_ray
from tests.support.rig import TOKEN, Rig


@pytest.fixture(scope="session")
def ray_address():
    with running_ray() as address:
        yield address


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    with running_vllm(tmp_path_factory.mktemp("vllm")) as engine:
        yield engine


@pytest.fixture(scope="session", autouse=True)
def early_vllm(request):
    """It starts while the tests that need none run."""
    if any("vllm" in test.fixturenames for test in request.session.items):
        request.getfixturevalue("vllm")


@pytest.fixture
async def rig(tmp_path):
    async with Rig(tmp_path, patience=240) as rig:
        yield rig


@pytest.fixture
async def simulated_fleet(rig):
    await rig.add_replica(slots=8, step_seconds=0.001)
    return await rig.add_gateway()


@pytest.fixture
async def with_real_fleet(rig, vllm):
    """Calls a function with a blocking `Fleet`, on a thread, while the agent and the gateway run here."""
    await rig.add_replica(vllm.url)
    await rig.add_gateway()

    def call(function):
        with Fleet._from_api(rig.operator, url=rig.gateway.url, token=TOKEN) as fleet:
            return function(fleet)

    return lambda function: asyncio.to_thread(call, function)
