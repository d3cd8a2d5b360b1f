"""A trainer that reads a stream through a queue gets every prompt once, fresh enough, through any restart."""

import asyncio
import json

import pytest

from rollout_fleet import Balanced, QueueError, RowsLost, TrajectoryQueue, WeightVersion, WholeGroups
from tests.support.models.toy_serving import model
from tests.support.waiting import soon

FIELDS = TrajectoryQueue.TRAJECTORY_FIELDS


def prompts(count):
    return [f"p{number}" for number in range(count)]


class Trainer:
    """The manual's loop. It notes each group's prompt, and how stale the group was."""

    def __init__(self, run, queue, step=0, fields=FIELDS, limit=None):
        self.run, self.queue, self.step, self.fields, self.limit = run, queue, step, fields, limit
        self.prompts, self.staleness = [], []

    async def train(self, steps=1000, size=4):
        for _ in range(steps):
            version = WeightVersion(self.run.epoch, self.step)
            limit = {} if self.limit is None else {"version": version, "max_staleness": self.limit}
            batch = await asyncio.to_thread(
                self.queue.get, "train", self.fields, size, sampler=WholeGroups(), timeout=30, **limit
            )
            if not batch:
                return
            with batch:
                for group in batch.to_groups():
                    oldest = min(each.oldest_version for each in group)
                    assert oldest.epoch == self.run.epoch
                    self.prompts.append(group.index)
                    self.staleness.append(self.step - oldest.version)
                await asyncio.sleep(0.05)  # the generator is the faster one
            self.step += 1
            await self.run.publish(model(self.step), version=self.step)


def score(queue, size):
    while batch := queue.get("reward", "text", size, timeout=30):
        with batch:
            batch.write({"reward": [1.0] * len(batch)})


@pytest.mark.parametrize(("own", "readers"), [(1, None), (1, 2), (0, None), (None, 1), (3, 0)], ids=str)
async def test_the_trainers_reading_paces_the_stream(run, queue, own, readers):
    stream = run.rollouts(prompts(40), group_size=2, max_tokens=2, max_staleness=own, queue=queue)
    await (trainer := Trainer(run, queue, limit=readers)).train()

    assert sorted(trainer.prompts) == list(range(40))
    assert max(trainer.staleness) == min(each for each in (own, readers) if each is not None)
    assert await stream.wait(10)
    assert (stream.stats.delivered, stream.state_dict()["own"]["pending"]) == (40, [])
    assert stream.stats.stale <= 12  # those that began before the first read


async def test_a_slow_group_keeps_its_place_before_it_goes_stale(run, queue):
    async def play(episode):
        await episode.generate(max_tokens=episode.metadata["length"])

    rows = [{"prompt": [1], "length": 300 if number == 1 else 2} for number in range(24)]
    stream = run.rollouts(rows, episode=play, queue=queue)
    with pytest.raises(TimeoutError):
        queue.get("train", FIELDS, 4, sampler=WholeGroups(), timeout=0)
    await (trainer := Trainer(run, queue)).train()

    assert 1 in trainer.prompts[:8] and sorted(trainer.prompts) == list(range(24))
    assert stream.stats.stale == 0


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


async def test_one_thread_can_score_and_train_in_turns(run, queue):
    await run.rollouts(prompts(22), max_tokens=1, queue=queue).wait()
    trainer = Trainer(run, queue, fields=[*FIELDS, "reward"])
    while batch := await asyncio.to_thread(queue.get, "reward", "text", 4, timeout=30):
        with batch:
            batch.write({"reward": [1.0] * len(batch)})
        await trainer.train(1)

    assert (sorted(trainer.prompts), max(trainer.staleness)) == (list(range(22)), 1)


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


@pytest.mark.parametrize("free_after", [None, "train"])
@pytest.mark.parametrize("workers_size", [1, 14])
async def test_a_reward_worker_is_not_taken_for_the_trainer_and_never_starves_it(
    run, tmp_path, free_after, workers_size
):
    with TrajectoryQueue(tmp_path / "queue", free_after=free_after) as queue:
        run.rollouts(prompts(30), max_tokens=1, queue=queue)
        trainer = Trainer(run, queue, fields=[*FIELDS, "reward"])
        await asyncio.gather(asyncio.to_thread(score, queue, workers_size), trainer.train())

    assert sorted(trainer.prompts) == list(range(30)) and max(trainer.staleness) <= 1


async def test_ranks_of_a_stream_share_the_demand_of_the_trainers_ranks(run, queue):
    for rank in range(2):
        run.rollouts(prompts(21), max_tokens=1, max_staleness=0, rank=rank, world_size=2, queue=queue)

    def draw(rank):
        if batch := queue.get("train", FIELDS, 2, sampler=Balanced(rank, 2, groups=True), timeout=30):
            with batch:
                return batch.to_groups()
        return None

    seen, step = [], 0
    while None not in (shares := await asyncio.gather(*(asyncio.to_thread(draw, rank) for rank in range(2)))):
        assert {group[0].oldest_version.version for share in shares for group in share} == {step}
        seen += [group.index for share in shares for group in share]
        await run.publish(model(step := step + 1), version=step)

    assert sorted(seen) == list(range(21))


@pytest.mark.parametrize("max_staleness", [1, None])
@pytest.mark.parametrize("keeps_queue", [True, False])
async def test_a_resume_delivers_once_each_prompt_that_the_checkpoint_has_not_had(
    fleet, run, queue, max_staleness, keeps_queue
):
    options = {"group_size": 2, "max_tokens": 1, "max_staleness": max_staleness}
    stream, first = run.rollouts(prompts(40), queue=queue, **options), Trainer(run, queue)
    await first.train(3)
    saved, had = json.dumps(stream.state_dict()), list(first.prompts)
    await first.train(4)
    # The trainer dies with a batch in hand.
    held = await asyncio.to_thread(queue.get, "train", FIELDS, 1, sampler=WholeGroups(), timeout=30)
    await stream._stop()

    resumed = await fleet.begin(model(3), version=3)
    queue = queue if keeps_queue else queue.partition("new")
    resumed.rollouts(prompts(40), queue=queue, state=json.loads(saved), **options)
    held.release()
    await (second := Trainer(resumed, queue, step=3)).train()

    assert sorted(had + second.prompts) == list(range(40))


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
