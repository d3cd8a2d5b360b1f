"""A replica never goes back a version, nor on to one that was withdrawn, whenever its agent dies."""

import asyncio
import threading
from pathlib import Path

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.agent import state_file
from rollout_fleet.agent.state_file import StateFile
from tests.support.generating import start_generating
from tests.support.models.toy_serving import assert_serves

pytestmark = pytest.mark.virtual_time


@pytest.fixture
def fill_volume(monkeypatch):
    """Returns a function after whose call every write of the state file fails for lack of room."""

    def write_to_full_volume(_, data):
        Path("/dev/full").write_bytes(data)

    return lambda: monkeypatch.setattr(state_file, "write_atomically", write_to_full_volume)


async def test_a_candidate_that_cannot_be_saved_is_never_served(replica, fleet, save_weights, fill_volume):
    await replica.swap(save_weights(1))
    await replica.offer(update := save_weights(2))
    running = await start_generating(fleet, replica, max_tokens=100)
    fill_volume()
    status = await replica.swap(update)
    failure = status.failures[update.id]

    assert (failure.reason, failure.local, status.serving) == (
        "StateNotSaved",
        True,
        WeightVersion(1, 1),
    )
    assert "No space left" in failure.message
    assert set((await running)[0].versions) == {None, WeightVersion(1, 1)}


async def test_a_version_that_the_operator_never_heard_of_outlasts_a_full_volume(
    replica, fleet, save_weights, fill_volume
):
    update = save_weights(1)
    await replica.direct(candidate=update, may_swap_to=update.id)
    await replica.until(lambda status: status.serving == update.version and not status.swapping)
    fill_volume()
    await replica.direct(candidate=None, may_swap_to=None)
    await replica.restart_agent()
    status = await replica.agent_status()

    assert (status.push, status.proven.version) == (None, update.version)
    await replica.direct()  # whose target is still the base model
    await assert_serves(fleet, 1)


async def test_the_target_is_served_from_a_full_volume(replica, fleet, save_weights, fill_volume):
    await replica.offer(update := save_weights(1))
    fill_volume()
    await replica.direct(target=update, candidate=None, may_swap_to=update.id)

    await replica.until(lambda status: status.serving == update.version)


async def test_a_withdrawn_permission_is_reported_only_once_no_restart_can_bring_it_back(
    rig, replica, monkeypatch
):
    update, write, may_write = rig.update(1), StateFile.write, threading.Event()
    await replica.direct(candidate=update, may_swap_to=update.id)
    monkeypatch.setattr(StateFile, "write", lambda *arguments: may_write.wait(10) and write(*arguments))
    withdrawal = asyncio.create_task(replica.direct(candidate=None, may_swap_to=None))
    await asyncio.sleep(0.1)
    assert (await replica.agent_status()).agent_spec.may_swap_to == update.id

    may_write.set()
    await replica.until(lambda status: status.agent_spec.may_swap_to is None)
    await withdrawal
    await replica.restart_agent()
    assert (await replica.agent_status()).agent_spec == replica.agent_spec


@pytest.mark.parametrize("turns", range(3, 10))
async def test_an_agent_stops_even_if_its_engine_ends_at_the_same_moment(replica, turns):
    replica.simulated.withholds_answers = "/health"
    await asyncio.sleep(0.6)  # until a health check is waiting
    replica.simulated.restart()
    for _ in range(turns):
        await asyncio.sleep(0)
    stopped, _ = await asyncio.wait([asyncio.create_task(replica.server.stop())], timeout=5)

    assert stopped
