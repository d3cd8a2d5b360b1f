"""A trainer's probe, and what becomes of weights that fail it. The engine is simulated."""

import asyncio

import pytest
import torch

from rollout_fleet import Probe, WeightVersion
from tests.support.generating import start_generating
from tests.support.models.toy_serving import assert_serves, assert_true_labels, model, probe_for


@pytest.mark.parametrize("policy", ["Recompute", "Keep"])
@pytest.mark.virtual_time
async def test_no_caller_sees_weights_that_fail_their_probe(rig, replica, fleet, policy):
    assert "probe" in (await rig.publish(replica, model(1), 1, probe=probe_for(1))).step_seconds
    running = await asyncio.gather(*(start_generating(fleet, replica, max_tokens=100 + n) for n in range(8)))
    update = await rig.write(model(9), 2, policy, probe=probe_for(2))
    failure = (await replica.swap(update)).failures[update.id]

    assert (failure.reason, failure.local, replica.simulated.starts) == ("ProbeFailed", False, 1)
    for (trajectory,) in await asyncio.gather(*running):
        assert (set(trajectory.versions), trajectory.finish_reason) == ({None, WeightVersion(1, 1)}, "length")
        assert_true_labels(trajectory)
    await rig.publish(replica, model(3), 3, probe=probe_for(3))
    await assert_serves(fleet, 3)


@pytest.mark.virtual_time
async def test_a_probe_reaches_a_canary_that_copies_from_a_peer_and_only_a_canary_runs_it(rig, replica):
    child = await rig.add_replica()
    await child.direct(peers=(replica.server.url,))
    update = await rig.write(model(1), 1, probe=probe_for(1))
    await replica.offer(update)
    proof = await child.swap(update)
    await replica.direct(target=proof.proven, candidate=None, may_swap_to=update.id)
    follower = await replica.until(lambda status: status.serving == update.version and not status.swapping)

    assert (proof.last_swap.bytes, "probe" in proof.last_swap.step_seconds) == (0, True)
    assert "probe" not in follower.last_swap.step_seconds


def test_a_probe_takes_tensors_and_judges_by_the_mean():
    probe = Probe(torch.tensor([1, 2, 3]), torch.tensor([-1.0, -2.0], requires_grad=True), tolerance=0.25)

    assert probe.judge([-1.5, -2.0]) is None
    assert "0.3 from the probe's" in probe.judge([-1.3, -1.7])
    assert probe.judge([float("nan"), -2.0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(([1], []), "2 to 8192"), (([1, 2], [0, 0]), "so 1 for these"), (([1, 2], [float("-inf")]), "finite")],
)
def test_a_bad_probe_is_refused_at_once(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        Probe(*arguments)


@pytest.mark.virtual_time
async def test_a_probe_does_not_wait_for_a_slot_of_a_full_engine(rig):
    replica = await rig.add_replica(slots=2)
    running = await start_generating(await rig.add_gateway(), replica, group_size=2, max_tokens=50_000)

    assert (await rig.publish(replica, model(1), 1, "Keep", probe_for(1))).pause_seconds < 5
    assert not running.done()
    running.cancel()
