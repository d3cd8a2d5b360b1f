"""Swaps under load, and with faults at every step. The engine is simulated."""

import asyncio

import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.agent.swap import RESET_SECONDS
from tests.support.generating import sample, start_generating
from tests.support.models.toy_serving import assert_serves, assert_true_labels
from tests.support.models.toy_tokens import cold_tokens
from tests.support.models.toy_weights import save_toy
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time

STEPS = ["/pause", "/collective_rpc", "/reset_prefix_cache", "/update_weight_version", "/resume"]


async def test_many_clients_through_many_swaps_all_finish_with_true_labels(replica, fleet, save_weights):
    async def client():
        while not swapped.done():
            assert_true_labels(await sample(fleet, max_tokens=12))

    async def swap_many_times():
        for number in range(1, 13):
            await replica.swap(save_weights(number, ["Recompute", "Drain"][number % 2]))

    swapped = asyncio.create_task(swap_many_times())
    await asyncio.gather(swapped, *(client() for _ in range(50)))
    await assert_serves(fleet, 12)


async def test_a_new_request_waits_through_a_swap_and_never_meets_a_paused_engine(
    replica, fleet, save_weights
):
    replica.simulated.may_load.clear()
    swap = asyncio.create_task(replica.swap(save_weights(1)))
    await soon(lambda: replica.simulated.loads)
    waiting = asyncio.create_task(assert_serves(fleet, 1))
    await asyncio.sleep(0.1)
    replica.simulated.may_load.set()
    await asyncio.gather(swap, waiting)

    assert replica.simulated.arrivals_while_paused == 0


async def test_requests_get_tokens_between_swaps_that_follow_at_once(replica, fleet, save_weights):
    running = await start_generating(fleet, replica)
    for number in (1, 2, 3):
        await replica.swap(save_weights(number))
    await asyncio.sleep(0.05)
    await fleet.abort()

    assert {version.version for version in (await running)[0].versions if version} == {0, 1, 2, 3}


async def test_the_same_weights_under_a_new_version_are_not_loaded_again(rig, replica, fleet, save_weights):
    await replica.swap(save_weights(1))
    save_toy(rig.store / "2", seed=1)
    await replica.swap(rig.update(2))
    trajectory = await sample(fleet)

    assert (trajectory.sampled_ids, trajectory.versions[-1]) == (cold_tokens(1, 8), WeightVersion(1, 2))
    assert replica.simulated.loads == 1


async def test_a_reset_that_answers_false_is_retried(replica, fleet, save_weights):
    running = await start_generating(fleet, replica, max_tokens=200)
    replica.simulated.failed_resets = 2
    await replica.swap(save_weights(1))

    assert replica.simulated.failed_resets == 0
    assert_true_labels((await running)[0])


async def test_a_reset_that_never_works_keeps_the_replica_closed(replica, save_weights):
    replica.simulated.failed_resets = 10**6
    update = save_weights(1)
    await replica.direct(candidate=update, may_swap_to=update.id)
    await asyncio.sleep(RESET_SECONDS)
    status = await replica.until(lambda status: status.failures)

    assert "could not reset its prefix cache" in status.failures[update.id].message
    assert not status.in_rotation


@pytest.mark.parametrize(("fault", "starts"), [("crash", 2), ("error", 2), ("mismatch", 1)])
async def test_a_bad_load_is_never_served_and_needs_no_operator(replica, fleet, save_weights, fault, starts):
    await replica.swap(save_weights(1))
    running = await start_generating(fleet, replica, max_tokens=100)
    replica.simulated.load_fault = fault
    bad = save_weights(2, "Keep")

    assert bad.id in (await replica.swap(bad)).failures
    assert_true_labels((await running)[0])
    await assert_serves(fleet, 1)
    assert replica.simulated.starts == starts
    await replica.swap(save_weights(3))
    await assert_serves(fleet, 3)


async def test_a_load_that_hangs_ends_at_its_deadline(replica, fleet, save_weights):
    replica.simulated.may_load.clear()
    update = save_weights(1, timeout=0.3)

    assert "did not answer" in (await replica.swap(update)).failures[update.id].message
    await assert_serves(fleet, 0)
    replica.simulated.may_load.set()


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("victim", ["agent", "engine"])
async def test_a_proven_version_serves_again_whatever_dies_mid_swap(
    replica, fleet, save_weights, victim, step
):
    await replica.swap(save_weights(1))
    update, killed = save_weights(2), asyncio.get_running_loop().create_future()

    def kill_after(path):
        if path == step and not killed.done() and (replica.simulated.paused or path == "/resume"):
            # The engine has done the step, and the agent never hears of it.
            replica.simulated.withholds_answers = True
            killed.set_result(None)

    replica.simulated.on_call = kill_after
    await replica.direct(candidate=update, may_swap_to=update.id)
    await killed
    if victim == "agent":
        await replica.restart_agent()
    else:
        replica.simulated.restart()
    replica.simulated.withholds_answers = False
    status = await replica.until(lambda status: status.in_rotation and not status.swapping)

    assert status.serving.version in (1, 2)
    assert_true_labels(await sample(fleet))


async def test_an_engine_that_cannot_be_proven_never_catches_up(rig, replica, save_weights):
    target = (await replica.swap(save_weights(1))).proven
    replica.simulated.layout = replace(replica.simulated.layout, unprovable="its kernels pack weights")
    replica.simulated.restart()
    status = await replica.until(lambda status: status.failures)

    assert (status.failures[target.id].reason, status.in_rotation) == ("Unprovable", False)
    assert replica.simulated.loads == 1


async def test_a_replica_with_other_contents_under_the_targets_version_gives_them_up(
    rig, replica, fleet, save_weights
):
    stray = save_weights(9, version=WeightVersion(1, 1))
    await replica.direct(candidate=stray, may_swap_to=stray.id)
    await replica.until(lambda status: status.serving == stray.version)
    target = (await (await rig.add_replica()).swap(save_weights(1))).proven
    await rig.replicas[1].server.stop()
    await replica.direct(target=target, candidate=None, may_swap_to=None)

    await assert_serves(fleet, 1)
