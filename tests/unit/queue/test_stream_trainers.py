"""Which task a stream takes for its trainer, and what becomes of the groups which that task misses."""

import asyncio

import pytest

from rollout_fleet import QueueError, RowsLost
from tests.support.models.toy_serving import model
from tests.support.waiting import soon
from tests.unit.queue.trainer import FIELDS, Trainer, prompts, score


async def test_groups_that_went_stale_before_the_trainer_came_are_sampled_again(run, queue):
    stream = run.rollouts(prompts(20), max_tokens=1, queue=queue)
    assert await stream.wait(30)
    await (trainer := Trainer(run, queue)).train()

    assert (sorted(trainer.prompts), max(trainer.staleness)) == (list(range(20)), 1)
    assert stream.stats.stale == queue.stats().tasks["train"].stale == 12


@pytest.mark.parametrize(
    ("fields", "limit"), [("text", None), ("token_ids", 2), (FIELDS, 2)], ids=["text", "tokens", "all"]
)
async def test_a_task_that_reads_before_the_trainer_costs_it_no_prompt(run, queue, fields, limit):
    stream = run.rollouts(prompts(16), max_tokens=1, queue=queue)
    await stream.wait()
    queue.get("log", fields, 16).ack()
    assert queue.get("log", fields, 16) is None
    await (trainer := Trainer(run, queue, limit=limit)).train(1)
    assert stream.state_dict()["own"]["pending"] == sorted({*range(16)} - {*trainer.prompts})
    await trainer.train()

    assert (sorted(trainer.prompts), max(trainer.staleness)) == (list(range(16)), 1)


@pytest.mark.parametrize("fields", ["token_ids", FIELDS], ids=["tokens", "all"])
async def test_of_two_tasks_that_may_be_the_trainer_neither_misses_a_prompt_or_gets_a_stale_one(
    run, queue, fields
):
    stream = run.rollouts(prompts(16), max_tokens=1, queue=queue)
    await stream.wait()
    queue.get("log", fields, 16).ack()
    await (trainer := Trainer(run, queue)).train(2)
    assert stream.state_dict()["own"]["pending"] == sorted({*range(16)} - {*trainer.prompts})
    with pytest.raises(QueueError, match=r"'log' has had them, task 'train' has not.*give version="):
        await trainer.train()

    trainer.limit = 1
    await trainer.train()
    assert (sorted(trainer.prompts), max(trainer.staleness)) == (list(range(16)), 1)


async def test_a_task_that_peeks_and_leaves_cannot_stall_a_trainer_that_looks_alike(run, queue):
    run.rollouts(prompts(400), max_tokens=1, queue=queue)
    (await asyncio.to_thread(queue.get, "peek", FIELDS, 2, timeout=30)).ack()

    with pytest.raises(QueueError, match=r"'peek'.*either may be the trainer"):
        await Trainer(run, queue).train(size=8)


@pytest.mark.parametrize(("field", "writes"), [("text", False), ("token_ids", True)])
async def test_a_lone_reader_is_the_trainer_once_the_run_publishes(run, queue, field, writes):
    stream, step, staleness = run.rollouts(prompts(20), max_tokens=1, queue=queue), 0, []
    await stream.wait()
    while batch := await asyncio.to_thread(queue.get, "train", field, 4, timeout=30):
        with batch:
            staleness += [step - version for version in batch.versions]
            if writes:
                batch.write({"loss": [0.0] * len(batch)})
        await run.publish(model(step := step + 1), version=step)

    assert (len(staleness), max(staleness), stream.state_dict()["own"]["pending"]) == (20, 1, [])


async def test_a_stale_group_that_no_worker_would_score_again_is_refused_and_kept(run, queue):
    stream = run.rollouts(prompts(16), max_tokens=1, queue=queue)
    await asyncio.to_thread(score, queue, 4)
    trainer = Trainer(run, queue, fields=[*FIELDS, "reward"])
    with pytest.raises(QueueError, match=r"reached the end before.*close the stream"):
        await trainer.train()
    assert max(trainer.staleness) == 1

    await stream.close()
    await trainer.train()
    assert sorted(trainer.prompts) == list(range(16))


async def test_the_partition_ends_although_the_groups_sampled_again_are_filtered(run, queue):
    verdicts = iter([True] * 12)
    stream = run.rollouts(prompts(12), max_tokens=1, keep=lambda _: next(verdicts, False), queue=queue)
    await stream.wait()
    await (trainer := Trainer(run, queue)).train()

    assert (len(trainer.prompts), stream.stats.filtered) == (8, 4)


async def test_a_resume_with_no_trainer_keeps_the_groups_that_are_in_the_queue(rig, run, queue):
    async with run.rollouts(prompts(6), max_tokens=1, queue=queue) as stream:
        await stream.wait()
    await run.rollouts(prompts(8), max_tokens=1, queue=queue, state=stream.state_dict()).wait()

    assert (queue.stats().rows, len(rig.replicas[0].simulated.requests)) == (8, 8)


async def test_a_group_whose_values_are_lost_is_sampled_again(run, queue, tmp_path):
    await run.rollouts(prompts(1), max_tokens=1, queue=queue).wait()
    for file in (tmp_path / "queue/payloads").iterdir():
        file.unlink()
    with pytest.raises(RowsLost):
        queue.get("train", FIELDS, 1)
    await (trainer := Trainer(run, queue)).train()

    assert trainer.prompts == [0]


async def test_a_group_that_cannot_be_stored_is_skipped_like_any_other_error(run, queue):
    rows = [{"prompt": "a", "picture": object()}, {"prompt": "b"}]
    stream = run.rollouts(rows, max_tokens=1, on_error="skip", queue=queue)
    await (trainer := Trainer(run, queue)).train()

    await soon(lambda: stream.stats.skipped == 1)
    assert (trainer.prompts, stream.stats.delivered) == ([1], 1)
