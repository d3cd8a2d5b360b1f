"""The queue in a folder, on real Ray and over real TransferQueue, and the fleets that feed it."""

import asyncio

import pytest

from rollout_fleet import Fleet, TrajectoryQueue
from tests.engine.vllm_process import running_vllm
from tests.pipeline.services import running_ray
from tests.support.rig import TOKEN, Rig
from tests.support.stand_in_operator import StandInOperator


@pytest.fixture
def queue(tmp_path):
    with TrajectoryQueue(tmp_path / "queue") as queue:
        yield queue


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
    operator = OperatorOn(asyncio.get_running_loop(), StandInOperator(rig.store_uri, rig.replicas))

    def call(function):
        with Fleet.connect(url=rig.gateway.url, token=TOKEN) as fleet:
            fleet._inner._kubernetes = operator
            return function(fleet)

    return lambda function: asyncio.to_thread(call, function)


class OperatorOn:
    """Lets a client on another event loop use the stand-in, which belongs to the rig's."""

    def __init__(self, loop, operator):
        self._loop, self._operator = loop, operator

    def __getattr__(self, name):
        return getattr(self._operator, name)

    async def post_sync(self, *arguments):
        return await self._there(self._operator.post_sync(*arguments))

    async def finished_sync(self, name):
        return await self._there(self._operator.finished_sync(name))

    def _there(self, call):
        return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, self._loop))
