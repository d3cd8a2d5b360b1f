"""A run's stream writes into a queue. The engine is simulated."""

import asyncio
from dataclasses import replace

import pytest

from rollout_fleet import QueueError, TrajectoryQueue, WeightVersion, WholeGroups
from rollout_fleet.queue.index import partitions, writing
from rollout_fleet.queue.messages import Writer, WriteRequest
from tests.support.waiting import soon

FIELDS = TrajectoryQueue.TRAJECTORY_FIELDS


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


@pytest.mark.parametrize("ranks_after", [1, 2, 3])
async def test_a_resume_from_a_state_older_than_the_queue_doubles_no_group(run, queue, ranks_after):
    def start(rank, ranks, state=None):
        return run.rollouts(
            list("abcde"), max_tokens=1, rank=rank, world_size=ranks, queue=queue, state=state
        )

    streams = [start(rank, 2) for rank in range(2)]
    states = [stream.state_dict() for stream in streams]
    for stream in streams:
        await stream.wait()
    for rank in range(ranks_after):
        await start(rank, ranks_after, states[rank] if ranks_after == 2 else states).wait()

    assert sorted(group.index for group in await read_all(queue)) == list(range(5))


async def test_a_partition_ends_when_all_of_its_streams_have(run, queue):
    gate = asyncio.Event()

    async def late_prompts():
        await gate.wait()
        yield "late"

    run.rollouts(late_prompts(), max_tokens=1, queue=queue)
    await run.rollouts(["early"], max_tokens=1, queue=queue).wait()
    with pytest.raises(TimeoutError):
        queue.get("train", "text", 2, timeout=0)
    gate.set()
    assert [group.prompt for group in await read_all(queue)] == ["early", "late"]


@pytest.mark.parametrize("dead_rank", [0, 1])
async def test_the_ranks_of_an_earlier_run_neither_end_a_partition_nor_keep_it_open(run, queue, dead_rank):
    backend = queue._connection.backend
    for rank in range(2):
        backend.run(
            partitions.add_writer, "default", Writer(f"old {rank}", "old", run.epoch - 1, rank, 2), []
        )
        backend.run(partitions.set_writer_state, f"old {rank}", rank != dead_rank, None)

    for rank in range(2):
        await run.rollouts(["a", "b"], max_tokens=1, rank=rank, world_size=2, queue=queue).wait()
        assert backend.run(partitions.status, "default").is_finished == (rank == 1)
    with pytest.raises(QueueError, match="has taken over"):
        backend.run(writing.commit, WriteRequest("default", [], epoch=run.epoch - 1))


async def test_a_stream_replaces_one_that_was_closed_after_an_error(run, queue):
    async with run.rollouts([{"prompt": "a", "picture": object()}], max_tokens=1, queue=queue) as stream:
        with pytest.raises(QueueError, match="stopped"):
            await read_all(queue)
        await soon(lambda: stream._sink._error, 60)
    with pytest.raises(QueueError, match="stopped"):
        await read_all(queue)

    run.rollouts(["b"], max_tokens=1, queue=queue)
    assert [group.prompt for group in await read_all(queue)] == ["b"]


async def test_a_reward_that_the_stream_does_not_give_is_left_to_a_worker(run, queue):
    async def play(episode):
        await episode.generate()
        return next(scores[episode.prompt])

    scores = {"none": iter([None, None]), "some": iter([None, 1]), "all": iter([1, 1])}
    await run.rollouts(list(scores), group_size=2, max_tokens=1, episode=play, queue=queue).wait()
    with queue.get("peek", "reward", 6, min_size=1) as scored, queue.get("judge", "text", 6) as batch:
        unscored = [row for row in batch.ids if row not in scored.ids]
        queue.put({"reward": [0.0] * 3}, ids=unscored)
        batch.write({"score": [5] * 6})

    groups = await read_all(queue, [*FIELDS, "reward"])
    assert {each.prompt: sorted(each.rewards) for each in groups} == {
        "none": [0, 0],
        "some": [0, 1],
        "all": [1, 1],
    }
    assert queue.get("judged", [*FIELDS, "score"], 1).to_groups(reward="score")[0].rewards == [5]


async def test_an_error_reaches_the_readers_and_the_stream_can_go_on(run, queue):
    rows = [{"prompt": "a", "picture": object()}]
    stream = run.rollouts(rows, max_tokens=1, queue=queue)

    with pytest.raises(QueueError, match=r"stopped: TypeError.*metadata.*prompt 0"):
        await read_all(queue)
    with pytest.raises(TypeError, match="metadata"):
        await stream.wait()
    assert await stream.wait()
    assert (await read_all(queue), stream.state_dict()["own"]["pending"]) == ([], [0])
