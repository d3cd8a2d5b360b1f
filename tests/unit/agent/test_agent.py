"""The agent under faults. The engine is simulated."""

import asyncio
import time

import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.agent.staging import fetcher
from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.protocol.http import bearer
from tests.support.contracts.engine_contract import sample, start_generating
from tests.support.models.toy_weights import save_toy
from tests.support.rig import TOKEN
from tests.support.simulated_engine import cold_tokens
from tests.support.waiting import soon

STEPS = ["/pause", "/collective_rpc", "/reset_prefix_cache", "/update_weight_version", "/resume"]


def assert_true_labels(trajectory):
    """In these tests, version N has the toy weights of seed N."""
    labels = list(filter(None, trajectory.versions))
    expected = {label: cold_tokens(label.version, len(labels)) for label in set(labels)}
    assert trajectory.sampled_ids == [expected[label][position] for position, label in enumerate(labels)]
    assert labels == sorted(labels) != []


async def assert_serves(fleet, number):
    trajectory = await sample(fleet)
    assert trajectory.versions[-1].version == number
    assert_true_labels(trajectory)


async def test_a_new_replica_serves_nothing_until_it_has_the_target(rig, save_weights):
    first = await rig.add_replica()
    target = (await first.swap(save_weights(3))).proven
    await first.server.stop()
    late = await rig.add_replica(serve=False)
    waiting = asyncio.create_task(assert_serves(await rig.add_gateway(), 3))
    await asyncio.sleep(0.1)

    assert (waiting.done(), (await late.agent_status()).activity) == (False, "Waiting for the operator.")
    await late.direct(target=target)
    await waiting


async def test_staging_does_not_pause_and_only_a_permit_does(replica, fleet, save_weights):
    calls = []
    replica.simulated.on_call = calls.append
    await replica.offer(save_weights(1))
    await assert_serves(fleet, 0)

    assert "/pause" not in calls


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


async def test_a_reset_that_never_works_keeps_the_replica_closed(replica, save_weights, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.swap.RESET_SECONDS", 0.1)
    replica.simulated.failed_resets = 10**6
    update = save_weights(1)
    agent_status = await replica.swap(update)

    assert "could not reset its prefix cache" in agent_status.failures[update.id].message
    assert not agent_status.in_rotation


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
    agent_status = await replica.until(
        lambda agent_status: agent_status.in_rotation and not agent_status.swapping
    )

    assert agent_status.serving.version in (1, 2)
    assert_true_labels(await sample(fleet))


async def test_an_idle_agent_sweeps_up_a_stray_file(rig, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.staging.stager.RETRY_SECONDS", 0.02)
    monkeypatch.setattr("rollout_fleet.agent.staging.stager._SWEEP_SECONDS", 0.1)
    replica = await rig.add_replica()

    for name in ("first.base", "second.base"):
        (stray := replica.stage / "copies" / name).touch()
        await soon(lambda stray=stray: not stray.exists())


async def test_only_the_served_version_stays_on_disk(replica, save_weights):
    for number in (1, 2, 3):
        agent_status = await replica.swap(save_weights(number))

    await soon(lambda: sorted(path.suffix for path in replica.stage.glob("*/*")) == [".base", ".json"])
    assert (replica.stage / f"copies/{agent_status.proven.digest}.json").exists()


async def test_a_file_that_arrives_late_is_waited_for_while_serving(rig, replica, fleet, monkeypatch):
    monkeypatch.setattr(fetcher, "_POLL_SECONDS", 0.02)
    swap = asyncio.create_task(replica.swap(rig.update(1)))
    await replica.until(lambda agent_status: "Waiting for files" in agent_status.activity)
    await assert_serves(fleet, 0)
    save_toy(rig.store / "1", seed=1)

    assert (await swap).serving == WeightVersion(1, 1)


async def test_slow_storage_does_not_block_the_event_loop(replica, fleet, save_weights, monkeypatch):
    open_checkpoint = fetcher.open_checkpoint
    monkeypatch.setattr(fetcher, "open_checkpoint", lambda *a, **k: time.sleep(1) or open_checkpoint(*a, **k))
    update = save_weights(1)
    await replica.direct(candidate=update)
    await replica.until(lambda agent_status: agent_status.activity == "Staging version 1:1.")
    await assert_serves(fleet, 0)

    assert update.id not in (await replica.agent_status()).staged


async def test_a_replica_that_cannot_get_the_target_leaves_rotation_until_it_can(rig, replica, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.staging.stager.RETRY_SECONDS", 0.05)
    monkeypatch.setattr(fetcher, "GRACE_SECONDS", 0)
    await replica.restart_agent()
    await replica.direct(target=rig.update(1))
    agent_status = await replica.until(lambda agent_status: agent_status.failures)
    assert (agent_status.in_rotation, "Cannot reach version 1:1" in agent_status.activity) == (False, True)

    await replica.direct(min_version=WeightVersion(1, 1))
    save_toy(rig.store / "1", seed=1)
    await replica.until(lambda agent_status: agent_status.serving == WeightVersion(1, 1))


async def test_an_engine_that_cannot_be_proven_never_catches_up(rig, replica, save_weights):
    target = (await replica.swap(save_weights(1))).proven
    replica.simulated.layout = replace(replica.simulated.layout, unprovable="its kernels pack weights")
    replica.simulated.restart()
    agent_status = await replica.until(lambda agent_status: agent_status.failures)

    assert (agent_status.failures[target.id].reason, agent_status.in_rotation) == ("Unprovable", False)
    assert replica.simulated.loads == 1


async def test_a_replica_with_other_contents_under_the_targets_version_gives_them_up(
    rig, replica, fleet, save_weights
):
    stray = save_weights(9, version=WeightVersion(1, 1))
    await replica.direct(candidate=stray, may_swap_to=stray.id)
    await replica.until(lambda agent_status: agent_status.serving == stray.version)
    target = (await (await rig.add_replica()).swap(save_weights(1))).proven
    await rig.replicas[1].server.stop()
    await replica.direct(target=target, candidate=None, may_swap_to=None)

    await assert_serves(fleet, 1)


async def test_a_pause_does_not_wait_for_a_swap_to_drain(replica, fleet, save_weights):
    running = await start_generating(fleet, replica, max_tokens=50_000)
    update = save_weights(1, "Drain")
    await replica.direct(candidate=update, may_swap_to=update.id)
    await replica.until(lambda agent_status: agent_status.swapping)
    await replica.direct(state=FleetState.PAUSED)

    assert (await asyncio.wait_for(running, 5))[0].finish_reason == "abort"


async def test_a_swap_is_prepared_while_serving_and_a_pause_does_not_wait_for_that(
    replica, fleet, save_weights
):
    replica.simulated.may_prepare = False
    swap = asyncio.create_task(replica.swap(save_weights(1)))
    running = await start_generating(fleet, replica)
    await replica.until(lambda agent_status: agent_status.staged.keys() > {"base"})
    await assert_serves(fleet, 0)
    await replica.direct(state=FleetState.PAUSED)
    assert (await running)[0].finish_reason == "abort"

    replica.simulated.may_prepare = True
    assert (await swap).last_swap.method == "InPlace"


async def test_the_audit_takes_a_drifted_engine_out_of_rotation(replica, fleet, save_weights, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.supervisor.AUDIT_SECONDS", 0.02)
    await replica.swap(save_weights(1))
    await asyncio.sleep(0.1)
    assert replica.simulated.starts == 1

    replica.simulated.weights += 1
    await soon(lambda: replica.simulated.starts == 2)
    await assert_serves(fleet, 1)


async def test_frequent_swaps_do_not_put_off_the_audit(replica, save_weights, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.supervisor.AUDIT_SECONDS", 0.3)
    for number in range(1, 200):
        await replica.swap(save_weights(number))
        if replica.simulated.audits:
            break

    assert replica.simulated.audits


async def test_a_staged_file_that_rots_is_fetched_again_and_never_loaded(
    replica, fleet, save_weights, monkeypatch
):
    monkeypatch.setattr("rollout_fleet.agent.supervisor.AUDIT_SECONDS", 0.02)
    await replica.swap(save_weights(1))
    (copy,) = replica.stage.glob("copies/*.base")
    with copy.open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x01")
    await soon(lambda: replica.simulated.starts == 2)

    await assert_serves(fleet, 1)


async def test_a_comparison_that_never_ends_gives_way_to_a_reload(replica, save_weights, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.supervisor.COMPARE_SECONDS", 0.05)
    replica.simulated.may_prepare = False

    assert (await replica.swap(save_weights(1))).last_swap.method == "Reload"


async def test_a_late_directive_does_nothing(replica, fleet):
    await replica.direct(generation=10)
    await replica.direct(generation=9, state=FleetState.PAUSED)

    await assert_serves(fleet, 0)


async def test_a_drain_refuses_new_requests_and_waits_for_running_ones(rig, replica, fleet):
    running = await start_generating(fleet, replica, max_tokens=100)
    async with rig.session.post(replica.server.url + "/drain", headers=bearer(TOKEN)) as response:
        assert (response.status, replica.simulated.sequences) == (204, set())

    assert (await running)[0].finish_reason == "length"
    assert not (await replica.agent_status()).in_rotation


@pytest.mark.parametrize("path", ["/pause", "/collective_rpc", "/fleet/exit"])
async def test_not_even_the_token_reaches_the_engines_own_control_routes(rig, replica, path):
    async with rig.session.post(replica.server.url + path, headers=bearer(TOKEN)) as response:
        assert response.status == 404


async def test_a_timed_pause_ends_with_no_operator(replica):
    await replica.direct(state=FleetState.PAUSED, paused_until=time.time() + 3600)
    await replica.until(lambda agent_status: agent_status.state is FleetState.PAUSED)
    await replica.direct(paused_until=time.time() + 0.05)

    await replica.until(lambda agent_status: agent_status.state is FleetState.SERVING)
