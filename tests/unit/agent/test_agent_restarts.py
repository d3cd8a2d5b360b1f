"""What a replica keeps when its agent or its engine starts again. The engine is simulated."""

import shutil

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.protocol.replica import WeightUpdate
from tests.support.models.toy_serving import assert_serves

pytestmark = pytest.mark.virtual_time


async def test_an_engine_that_restarts_unnoticed_never_answers_with_the_base_model(
    replica, fleet, save_weights
):
    await replica.swap(save_weights(5))
    replica.simulated.restart()

    await assert_serves(fleet, 5)


async def test_restarts_need_neither_the_store_nor_the_operator(rig, replica, fleet, save_weights):
    await replica.swap(save_weights(5))
    shutil.rmtree(rig.store)
    replica.simulated.restart()
    await replica.restart_agent()

    await assert_serves(fleet, 5)


async def test_an_agent_whose_saved_state_a_power_cut_wiped_waits_for_the_operator(
    replica, fleet, save_weights
):
    await replica.swap(save_weights(5))
    await replica.server.stop()
    (replica.stage / "state.json").write_bytes(bytes(500))
    replica.simulated.restart()
    await replica.restart_agent()
    assert (await replica.agent_status()).activity == "Waiting for the operator."

    await replica.direct()

    await assert_serves(fleet, 5)


LATE = WeightUpdate("late", WeightVersion(1, 9), "file:///nowhere", None)


@pytest.mark.parametrize(
    "changes",
    [
        [{"candidate": LATE}],
        [{"candidate": LATE, "may_swap_to": "late"}],
        [{"candidate": LATE, "may_swap_to": "late"}, {"may_swap_to": None}],
        [{"candidate": LATE, "may_swap_to": "late"}, {"candidate": None}],
        [{"min_version": WeightVersion(1, 1)}],
        [{"candidate": LATE, "min_version": WeightVersion(1, 2)}],
        [{"candidate": LATE, "state": FleetState.PAUSED}],
        [{"peers": ()}, {"candidate": LATE, "min_version": WeightVersion(1, 1)}],
    ],
)
async def test_every_pushed_spec_outlasts_a_restart(rig, replica, save_weights, changes):
    await replica.swap(save_weights(1))
    for change in ({"peers": ((await rig.add_replica()).server.url,)}, *changes):
        await replica.direct(**change)
    await replica.restart_agent()

    assert (await replica.agent_status()).agent_spec == replica.agent_spec


async def test_a_damaged_host_copy_is_fetched_again(replica, fleet, save_weights):
    await replica.swap(save_weights(5))
    await replica.server.stop()
    (copy,) = replica.stage.glob("copies/*.base")
    copy.write_bytes(copy.read_bytes()[:-1] + b"\x01")
    replica.simulated.restart()
    await replica.restart_agent()

    await assert_serves(fleet, 5)
