"""What the gateway tells an autoscaler."""

import asyncio
import itertools

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models.toy_weights import save_toy
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time


@pytest.fixture
async def replica(rig):
    return await rig.add_replica(slots=8)


async def demand(rig):
    async with rig.session.get(rig.gateway.url + "/metrics") as response:
        families = {each.name: each for each in text_string_to_metric_families(await response.text())}
    return {each.labels["state"]: each.value for each in families["rollout_fleet_demand_sequences"].samples}


async def test_demand_counts_what_waits_for_slots_and_then_what_waits_for_a_version(
    rig, replica, fleet, tmp_path, monkeypatch
):
    # A stream keeps a thread, and while that lives the virtual clock runs at its real speed.
    monkeypatch.setattr("rollout_fleet.client.rollouts.scheduler.CAPACITY_POLL_SECONDS", 0.02)

    async def reaches(**expected):
        async def has_it():
            return await demand(rig) == expected

        await soon(has_it, 60, 0.02)

    run = await fleet.begin(save_toy(tmp_path / "1"))
    stream = run.rollouts(itertools.repeat([1]), group_size=4, max_staleness=0, max_tokens=2)
    replica.simulated.paused = True
    batch = asyncio.ensure_future(anext(stream.batches(10)))
    await reaches(running=10, queued=0, slots=30, staleness=0)

    replica.simulated.paused = False
    await batch
    await reaches(running=0, queued=0, slots=0, staleness=40)


async def test_a_query_that_would_put_anything_in_a_label_is_refused(rig, fleet):
    query = {"stream": '"} 1', "slots": "1", "staleness": "1"}
    async with rig.session.get(rig.gateway.url + "/fleet/slots", params=query) as response:
        assert (response.status, (await demand(rig)).keys()) == (400, {"running", "queued"})
