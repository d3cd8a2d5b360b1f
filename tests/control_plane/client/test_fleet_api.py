"""The contract of `FleetApi`, against a real API server and the real operator."""

from functools import partial

import pytest

from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from tests.control_plane.steps import hold_loads, release_loads
from tests.support.contracts.fleet_api_contract import Backend, FleetApiContract


class TestKubernetes(FleetApiContract):
    @pytest.fixture
    async def backend(self, kubectl, simulated):
        simulated.start(1)
        api = await KubernetesFleetApi.open("policy", kubectl.namespace, context=None)
        yield Backend(
            api=api,
            store=simulated.store,
            token=simulated.token,
            api_key=simulated.api_key,
            hold_loads=partial(hold_loads, simulated),
            release_loads=partial(release_loads, simulated),
            delete_sync=partial(kubectl, "delete", "ws"),
            delete_fleet=partial(kubectl, "delete", "rr", "policy"),
        )
        await api.close()
