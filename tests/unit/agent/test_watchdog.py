"""An engine that stalls is restarted, and one that only seems to is left alone."""

import asyncio

import pytest

from rollout_fleet.agent import watchdog
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from tests.support.models.toy_weights import save_toy
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time

CHECK_SECONDS = 0.01
TWICE_THE_PATIENCE = 2 * CHECK_SECONDS * watchdog.CHECKS_BEFORE_RESTART


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    """Minutes of decoding steps would be slow even on virtual time."""
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", CHECK_SECONDS)


async def test_an_engine_that_is_healthy_but_makes_no_tokens_is_restarted(impatient, fleet, replica):
    replica.simulated.paused = True
    ((trajectory,),) = await fleet.generate([[1]], max_tokens=3)

    assert (replica.simulated.starts, trajectory.finish_reason) == (2, "length")


async def test_a_slow_load_and_a_pause_are_left_alone(impatient, rig, fleet, replica):
    running = asyncio.create_task(fleet.generate([[1]], max_tokens=50_000))
    await soon(lambda: replica.simulated.generated)
    save_toy(rig.store / "1")
    replica.simulated.may_load.clear()
    swap = asyncio.create_task(replica.swap(rig.update(1)))
    await soon(lambda: replica.simulated.loads)
    await asyncio.sleep(TWICE_THE_PATIENCE)
    replica.simulated.may_load.set()
    await swap
    await replica.direct(state=FleetState.PAUSED, pause_policy=PausePolicy.KEEP)
    await asyncio.sleep(TWICE_THE_PATIENCE)

    assert (replica.simulated.starts, running.done()) == (1, False)
    running.cancel()


async def test_a_request_whose_tokens_are_all_made_is_no_stall(impatient, fleet, replica):
    def own_requests():
        return sum(body["prompt"] == [0] for body in replica.simulated.requests)

    replica.simulated.withholds_answers = "/v1/completions"
    running = asyncio.create_task(fleet.generate([[1]], max_tokens=1))
    await soon(own_requests)
    await asyncio.sleep(TWICE_THE_PATIENCE)

    assert (replica.simulated.starts, running.done()) == (1, False)
    running.cancel()
