"""The contract of `FleetApi`, for the implementations that need no Kubernetes."""

import pytest

from rollout_fleet.client.connection.readiness import is_ready
from tests.support.contracts.fleet_api_contract import PATIENCE, Backend, FleetApiContract
from tests.support.memory_backend import MemoryApiServer, RigPodProvider, running_operator
from tests.support.rig import API_KEY, TOKEN

pytestmark = pytest.mark.virtual_time


def backend_in_memory(api, rig, engine):
    return Backend(
        api=api,
        store=rig.store,
        token=TOKEN,
        api_key=API_KEY,
        hold_loads=engine.may_load.clear,
        release_loads=engine.may_load.set,
        delete_sync=api.delete_sync,
        delete_fleet=api.delete_fleet,
    )


class TestTheStandInOperator(FleetApiContract):
    @pytest.fixture
    def backend(self, rig, replica):
        return backend_in_memory(rig.operator, rig, replica.simulated)


class TestTheRealReconcilerInMemory(FleetApiContract):
    @pytest.fixture
    async def backend(self, rig):
        api = MemoryApiServer(replicas=1, weightStore={"uri": rig.store_uri})
        async with running_operator(api, RigPodProvider(rig), rig.session):
            await api.until(is_ready, PATIENCE)
            yield backend_in_memory(api, rig, rig.replicas[0].simulated)
