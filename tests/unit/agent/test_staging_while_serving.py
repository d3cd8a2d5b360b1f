"""Staging runs beside the engine, and no trouble with files stops the replica from serving."""

import asyncio
import threading

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.agent.staging import fetcher, stager
from tests.support.models.toy_serving import assert_serves
from tests.support.models.toy_weights import save_toy
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time


async def test_staging_does_not_pause_and_only_permission_to_swap_does(replica, fleet, save_weights):
    calls = []
    replica.simulated.on_call = calls.append
    await replica.offer(save_weights(1))
    await assert_serves(fleet, 0)

    assert "/pause" not in calls


async def test_an_idle_agent_sweeps_up_a_stray_file(replica):
    for name in ("first.base", "second.base"):
        (stray := replica.stage / "copies" / name).touch()
        await soon(lambda stray=stray: not stray.exists(), timeout=90, interval=1)


async def test_only_the_served_version_stays_on_disk(replica, save_weights):
    for number in (1, 2, 3):
        status = await replica.swap(save_weights(number))

    await soon(lambda: sorted(path.suffix for path in replica.stage.glob("*/*")) == [".base", ".json"])
    assert (replica.stage / f"copies/{status.proven.digest}.json").exists()


async def test_a_file_that_arrives_late_is_waited_for_while_serving(rig, replica, fleet):
    swap = asyncio.create_task(replica.swap(rig.update(1)))
    await replica.until(lambda status: "Waiting for files" in status.activity)
    await assert_serves(fleet, 0)
    save_toy(rig.store / "1", seed=1)

    assert (await swap).serving == WeightVersion(1, 1)


async def test_slow_storage_does_not_block_the_event_loop(replica, fleet, save_weights, monkeypatch):
    open_checkpoint, may_open = fetcher.open_checkpoint, threading.Event()

    def open_slowly(*arguments):
        may_open.wait(10)
        return open_checkpoint(*arguments)

    monkeypatch.setattr(fetcher, "open_checkpoint", open_slowly)
    update = save_weights(1)
    await replica.direct(candidate=update)
    await replica.until(lambda status: status.activity == "Staging version 1:1.")
    await assert_serves(fleet, 0)

    assert update.id not in (await replica.agent_status()).staged
    may_open.set()
    await replica.until(lambda status: update.id in status.staged)


async def test_a_replica_that_cannot_get_the_target_leaves_rotation_until_it_can(rig, replica):
    await replica.direct(target=rig.update(1))
    await asyncio.sleep(fetcher.GRACE_SECONDS)
    status = await replica.until(lambda status: status.failures)
    assert (status.in_rotation, "Cannot reach version 1:1" in status.activity) == (False, True)

    await replica.direct(min_version=WeightVersion(1, 1))
    save_toy(rig.store / "1", seed=1)
    await asyncio.sleep(stager.RETRY_SECONDS)
    await replica.until(lambda status: status.serving == WeightVersion(1, 1))
