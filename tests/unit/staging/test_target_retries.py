"""A target that keeps failing is tried less and less often."""

import asyncio
import itertools

import pytest

from rollout_fleet.agent.staging.area import StagingArea
from rollout_fleet.agent.staging.backoff import Backoff
from rollout_fleet.agent.staging.stager import RETRY_SECONDS
from rollout_fleet.api.uris import upload_uri

pytestmark = pytest.mark.virtual_time


def test_the_waits_double_up_to_a_cap_and_differ(world):
    backoff, tries = Backoff(5, 120), []
    for second in range(3600):
        if backoff.is_due("target"):
            tries.append(second)
        world.clock.advance(1)
    waits = [later - earlier for earlier, later in itertools.pairwise(tries)]

    for wait, longest in zip(waits, itertools.chain([10, 20, 40, 80], itertools.repeat(120)), strict=False):
        assert longest / 2 <= wait <= longest + 2
    assert len(set(waits[4:])) > 5
    assert backoff.is_due("the next target")


@pytest.fixture
def tries(replica, monkeypatch):
    """Returns a list that gets the job of each further try at staging."""
    stage, jobs = StagingArea.stage, []

    def record(area, job, on_wait):
        jobs.append(job)
        return stage(area, job, on_wait)

    monkeypatch.setattr(StagingArea, "stage", record)
    return jobs


async def test_a_target_with_a_wrong_digest_is_not_read_again_and_again(tries, replica, save_weights):
    await replica.direct(target=save_weights(1, digest="0" * 32))
    await asyncio.sleep(12 * RETRY_SECONDS)

    assert 2 < len(tries) < 7


async def test_a_target_that_awaits_an_upload_is_looked_for_at_the_first_pace(tries, rig, replica):
    version = rig.update(1).version
    await replica.direct(target=rig.update(1, uri=upload_uri(version)))
    await asyncio.sleep(12 * RETRY_SECONDS)

    assert len(tries) >= 11
