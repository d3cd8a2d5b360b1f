"""A run's stream writes into a queue. The engine is simulated."""

import asyncio
from dataclasses import replace

import pytest

from rollout_fleet import QueueError, TrajectoryQueue, WeightVersion, WholeGroups
from tests.support.waiting import soon
from tests.unit.test_probe import model

FIELDS = TrajectoryQueue.TRAJECTORY_FIELDS


@pytest.fixture
async def run(rig, simulated_fleet):
    return await rig.begin(simulated_fleet, model(0))


async def read_all(queue, fields=FIELDS, **more):
    groups = []
    while batch := await asyncio.to_thread(
        queue.get, "train", fields, 2, sampler=WholeGroups(), timeout=60, **more
    ):
        with batch:
            groups += batch.to_groups()
    return groups


async def test_groups_come_out_of_the_queue_as_the_stream_made_them(run, queue):
    made, rows = {}, [{"prompt": f"p{n}", "answer": (n, [n])} for n in range(5)]

    def note(group):
        made[group.index] = replace(group, staleness=2)
        return True

    stream = run.rollouts(
        rows, group_size=3, max_tokens=4, reward=lambda each: len(each.text), keep=note, queue=queue
    )
    groups = await read_all(queue, [*FIELDS, "reward"], version=WeightVersion(run.epoch, 2))
    await stream.wait()

    assert ({group.index: group for group in groups}, len(groups)) == (made, 5)
    with pytest.raises(ValueError, match="writes into a queue"):
        await anext(stream)


async def test_a_full_queue_stops_the_stream_and_a_resume_loses_no_prompt(run, tmp_path):
    prompts = [f"p{n}" for n in range(12)]
    with TrajectoryQueue(tmp_path / "queue", max_rows=4, free_after="train") as queue:
        async with run.rollouts(prompts, group_size=2, max_tokens=2, queue=queue) as stream:
            await soon(lambda: stream.stats.delivered == 3, 60)
            assert not await stream.wait(0)
        assert queue.stats().rows == 4

        run.rollouts(prompts, group_size=2, max_tokens=2, queue=queue, state=stream.state_dict())
        assert sorted(group.index for group in await read_all(queue)) == list(range(12))


async def test_a_partition_ends_when_all_ranks_have(run, queue):
    def start(rank):
        return run.rollouts(["a", "b", "c"], max_tokens=1, rank=rank, world_size=2, queue=queue)

    await start(0).wait()
    with pytest.raises(TimeoutError):
        queue.get("train", "text", 3, timeout=0)
    await start(1).wait()
    assert len(await read_all(queue)) == 3


async def test_an_error_reaches_the_readers_and_the_stream_can_go_on(run, queue):
    rows = [{"prompt": "a", "picture": object()}]
    stream = run.rollouts(rows, max_tokens=1, queue=queue)

    with pytest.raises(QueueError, match=r"stopped: TypeError.*metadata.*prompt 0"):
        await read_all(queue)
    with pytest.raises(TypeError, match="metadata"):
        await stream.wait()
    assert await stream.wait()
    assert (await read_all(queue), stream.state_dict()["own"]["pending"]) == ([], [0])
