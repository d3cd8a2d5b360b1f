"""A target that keeps failing is tried less and less often."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from rollout_fleet.agent.staging import backoff, stager
from rollout_fleet.agent.staging.area import StagingArea
from rollout_fleet.agent.staging.backoff import Backoff
from rollout_fleet.api.uris import upload_uri
from tests.support.waiting import soon


def test_the_waits_double_up_to_a_cap_and_differ(monkeypatch):
    loop = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr(backoff, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    retries, tries = Backoff(5, 120), []
    for now in range(3600):
        if retries.is_due("target"):
            tries.append(now)
    waits = [later - earlier for earlier, later in itertools.pairwise(tries)]

    for wait, longest in zip(waits, itertools.chain([10, 20, 40, 80], itertools.repeat(120)), strict=False):
        assert longest / 2 <= wait <= longest + 1
    assert len(set(waits[4:])) > 5
    assert retries.is_due("the next target")


@pytest.fixture
def tries(monkeypatch):
    stage, tries = StagingArea.stage, []
    monkeypatch.setattr(stager, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(StagingArea, "stage", lambda *arguments: tries.append(1) or stage(*arguments))
    return tries


async def test_a_target_with_a_wrong_digest_is_not_read_again_and_again(tries, replica, save_weights):
    tries.clear()
    await replica.direct(target=save_weights(1, digest="0" * 32))
    await asyncio.sleep(1)

    assert 2 < len(tries) < 10


async def test_a_target_that_awaits_an_upload_is_looked_for_at_the_first_pace(tries, rig, replica):
    update = rig.update(1)
    await replica.direct(target=rig.update(1, uri=upload_uri(update.version)))

    await soon(lambda: len(tries) > 20)
