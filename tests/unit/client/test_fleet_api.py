"""The contract of `FleetApi`, for the implementations that need no Kubernetes."""

import pytest

from tests.support.contracts.fleet_api_contract import Backend, FleetApiContract
from tests.support.rig import API_KEY, TOKEN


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
