"""Sleep and wake. The simulated engine objects to a load or a resume that is early."""

import asyncio

import pytest

from rollout_fleet import Probe, WeightVersion
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from tests.support.generating import sample, start_generating
from tests.support.models.toy_tokens import cold_tokens, fingerprint, prompt_logprobs
from tests.support.models.toy_weights import save_toy, toy_tensors

pytestmark = pytest.mark.virtual_time


@pytest.mark.parametrize(("policy", "ending"), [("Abort", "abort"), ("Drain", "length"), ("Keep", "length")])
async def test_running_requests_follow_the_pause_policy(replica, fleet, policy, ending):
    running = await start_generating(fleet, replica, max_tokens=100)
    await replica.sleep(pause_policy=PausePolicy(policy))
    assert len(replica.simulated.sequences) == (policy == "Keep")
    await replica.wake()
    (trajectory,) = await running

    assert trajectory.finish_reason == ending
    assert trajectory.sampled_ids == cold_tokens(0, len(trajectory.sampled_ids))


@pytest.mark.parametrize(("level", "loads"), [(1, 1), (2, 2)])
async def test_an_agent_that_restarts_meanwhile_neither_wakes_nor_forgets(
    replica, fleet, save_weights, level, loads
):
    await replica.swap(save_weights(5))
    await replica.sleep(level)
    await replica.restart_agent()
    assert (await replica.until(lambda status: status.state is FleetState.ASLEEP)).in_rotation
    assert replica.simulated.asleep == {"weights", "kv_cache"}
    await replica.wake()

    assert (await sample(fleet)).sampled_ids == cold_tokens(5, 8)
    assert (replica.simulated.loads, replica.simulated.starts) == (loads, 1)


async def test_an_engine_that_restarts_meanwhile_goes_back_to_sleep(replica, fleet, save_weights):
    await replica.swap(save_weights(5))
    await replica.sleep()
    replica.simulated.restart()
    await replica.until(lambda status: status.state is FleetState.ASLEEP and replica.simulated.asleep)
    await replica.wake()

    assert (await sample(fleet)).sampled_ids == cold_tokens(5, 8)


async def test_no_request_passes_until_the_weights_are_back(replica, fleet, save_weights):
    await replica.swap(save_weights(5))
    await replica.sleep()
    replica.simulated.may_load.clear()
    await replica.direct(state=FleetState.SERVING, asleep=())
    waiting = asyncio.create_task(sample(fleet))
    await asyncio.sleep(0.1)
    assert ((await replica.agent_status()).state, replica.simulated.sequences) == (None, set())
    replica.simulated.may_load.set()

    assert (await waiting).sampled_ids == cold_tokens(5, 8)


@pytest.mark.parametrize(("probed_seed", "served"), [(6, 6), (7, 0)])
async def test_a_waking_engine_goes_straight_to_a_candidate(
    rig, replica, fleet, tmp_path, probed_seed, served
):
    probe = Probe([5, 6], prompt_logprobs(fingerprint(toy_tensors(probed_seed)), [5, 6]), 1e-6)
    await replica.sleep()
    await replica.offer(update := await rig.write(save_toy(tmp_path / "6", 6), 6, probe=probe))
    await replica.wake(may_swap_to=update.id)
    trajectory = await sample(fleet)

    assert (trajectory.versions[-1], trajectory.sampled_ids) == (
        WeightVersion(served > 0, served),
        cold_tokens(served, 8),
    )
    assert replica.simulated.loads == (1 if served else 2)


async def test_waking_on_the_same_version_aborts_nothing(replica, fleet, save_weights):
    await replica.swap(save_weights(5, "Abort"))
    running = await start_generating(fleet, replica, max_tokens=100)
    await replica.sleep(pause_policy=PausePolicy.KEEP)
    await replica.wake()

    assert (await running)[0].sampled_ids == cold_tokens(5, 100)


async def test_a_probe_that_a_new_sleep_cuts_off_runs_at_the_next_waking(rig, replica, tmp_path):
    probe = Probe([5, 6], prompt_logprobs(fingerprint(toy_tensors(6)), [5, 6]), 1e-6)
    await replica.sleep()
    await replica.offer(update := await rig.write(save_toy(tmp_path / "6", 6), 6, probe=probe))
    replica.simulated.may_load.clear()
    await replica.direct(state=FleetState.SERVING, asleep=(), may_swap_to=update.id)
    await replica.until(lambda status: status.swapping)
    await replica.direct(state=FleetState.ASLEEP, asleep=("weights", "kv_cache"))
    replica.simulated.may_load.set()
    await replica.sleep()

    assert (await replica.wake()).serving == update.version


async def test_an_agent_that_died_as_it_put_the_engine_to_sleep_finishes_that(replica):
    await replica.sleep()
    await replica.server.stop()
    replica.simulated.asleep.clear()
    await replica.start_agent(replica.server.port)
    await replica.until(lambda status: status.state is FleetState.ASLEEP)

    assert replica.simulated.asleep == {"weights", "kv_cache"}
