"""The rollout stream, from a real run through a real gateway and agents. The engines are simulated."""

import asyncio
import itertools
import json
import random
import shutil
import threading

import pytest
import torch

from rollout_fleet import Fleet, FleetError, WeightVersion
from tests.support.models.toy_serving import assert_true_labels, model
from tests.support.models.toy_tokens import text_of
from tests.support.waiting import soon

SLOTS = 8


@pytest.fixture
async def replica(rig):
    return await rig.add_replica(slots=SLOTS, step_seconds=0.001)


def rows(*lengths):
    return [{"prompt": [1], "length": length} for length in lengths]


async def as_long_as_its_row_says(episode):
    await episode.generate(max_tokens=episode.metadata["length"])


def long_tailed():
    dice = random.Random(0)
    return ({"prompt": [1], "length": dice.choice([2, 2, 4, 8, 40])} for _ in itertools.count())


async def test_prompts_of_every_kind_come_out_as_whole_groups(run):
    chat = [{"role": "user", "content": "Hi"}]
    prompts = [
        "Hi",
        torch.tensor([7, 8]),
        chat,
        {"messages": chat, "chat_template_kwargs": {"b": 2}, "answer": 4},
    ]
    stream = run.rollouts(iter(prompts), group_size=3, max_tokens=2, chat_template_kwargs={"a": 1})
    groups = sorted([group async for group in stream], key=lambda group: group.index)

    assert [[text_of(each.token_ids[:-2]) for each in group] for group in groups] == [
        [text] * 3 for text in ("Hi", "\x07\x08", "<user>Hi{'a': 1}", "<user>Hi{'a': 1, 'b': 2}")
    ]
    assert (groups[3].prompt, groups[3].metadata["answer"], groups[3][0].metadata["answer"]) == (chat, 4, 4)


@pytest.mark.parametrize("count", [0, 3])
async def test_fewer_prompts_than_replicas_or_none(rig, count):
    for _ in range(8):
        await rig.add_replica()
    fleet = await rig.add_gateway()
    run = await fleet.begin(model(0))

    async def prompts():
        for _ in range(count):
            yield "Hi"

    batches = [len(batch) async for batch in run.rollouts(prompts(), max_tokens=2).batches(2)]

    assert batches == ([2, 1] if count else [])


async def test_groups_come_as_they_finish_and_a_freed_slot_is_refilled(run, replica):
    stream = run.rollouts(rows(400, *[10] * 30), max_staleness=None, episode=as_long_as_its_row_says)

    assert [group.index async for group in stream][-1] == 0
    assert replica.simulated.steps < 420


async def test_an_endless_source_and_a_slow_trainer_take_bounded_memory(run, replica):
    read = itertools.count()
    stream = run.rollouts((f"prompt {n}" for n in read), max_staleness=None, max_tokens=1)
    await anext(stream.batches(4))
    await asyncio.sleep(0.3)
    await soon(lambda: not replica.simulated.sequences)

    assert next(read) < 4 + 4 * 4 + 3 * SLOTS


@pytest.mark.parametrize(
    ("max_staleness", "every", "numbering", "most_stale"),
    [(0, 1, 1, 0), (1, 1, 1, 0), (3, 1, 1, 0), (0, 3, 1, 0), (1, 3, 3, 4), (4, 2, 2, 0)],
    ids=str,
)
async def test_staleness_is_kept_by_pacing(run, max_staleness, every, numbering, most_stale):
    stream = run.rollouts(
        long_tailed(), group_size=2, max_staleness=max_staleness, episode=as_long_as_its_row_says
    )
    step, published, seen = 0, 0, []
    async for groups in stream.batches(4):
        for group in groups:
            oldest = min(version.version for each in group for version in each.versions if version)
            assert group.staleness == published - oldest <= max_staleness
            seen.append(group)
        if (step := step + 1) == 8:
            break
        if step % every == 0:
            await run.publish(model(published := published + numbering), version=published)

    for trajectory in itertools.chain(*seen):
        assert_true_labels(trajectory)
    assert stream.stats.stale <= most_stale
    assert any(group.staleness for group in seen) == (max_staleness >= numbering)
    assert len({group.index for group in seen}) == 32


async def test_a_trainer_that_publishes_early_gets_its_prompts_sampled_again(run):
    stream = run.rollouts(rows(*[5] * 12), max_staleness=0, episode=as_long_as_its_row_says)
    groups = [await anext(stream)]
    await run.publish(model(1), version=1)
    groups += [group async for group in stream]

    assert sorted(group.index for group in groups) == list(range(12))
    assert {group[0].versions[-1] for group in groups[1:]} == {WeightVersion(1, 1)}
    assert stream.stats.stale > 0


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_rewards_and_filters_run_beside_generation_and_cannot_starve_a_batch(run, kind):
    together, threads = threading.Barrier(2, timeout=5), set()

    def reward(trajectory):
        threads.add(threading.current_thread())
        if kind == "plain" and trajectory.metadata["length"] == 1:
            together.wait()
        return torch.tensor(len(trajectory.sampled_ids))

    def keep(group):
        return group.rewards[0] % 5 == 0

    def as_async(function):
        async def call(argument):
            return function(argument)

        return call if kind == "async" else function

    stream = run.rollouts(
        rows(*range(1, 21)),
        group_size=2,
        max_staleness=0,
        episode=as_long_as_its_row_says,
        reward=as_async(reward),
        keep=as_async(keep),
    )
    batches = [sorted(group.rewards for group in batch) async for batch in stream.batches(2)]

    assert batches == [[[5, 5], [10, 10]], [[15, 15], [20, 20]]]
    assert (stream.stats.filtered, threading.current_thread() in threads) == (16, kind == "async")


async def test_a_stream_that_is_over_or_dropped_neither_hides_an_error_nor_goes_on_sampling(
    rig, run, replica
):
    assert [len(group) async for group in run.rollouts(["Hi"], max_tokens=1)] == [1]
    await anext(run.rollouts(itertools.repeat("Hi"), max_staleness=0, max_tokens=1).batches(2))
    for version in range(1, 6):
        await (await run.publish(model(version), version=version)).wait()
    assert len(replica.simulated.requests) <= 5

    shutil.rmtree(rig.store)
    await run.publish(model(6), version=6)
    with pytest.raises(FleetError, match="could not be written"):
        await run.publish(model(7), version=7)


async def test_a_restarted_trainer_loses_no_prompt_and_trains_on_none_twice(run, replica):
    prompts, trained, state = rows(*[60, 2, 2, 9] * 6), [], None
    for _ in range(3):
        async with run.rollouts(prompts, max_staleness=None, episode=as_long_as_its_row_says) as stream:
            if state:
                stream.load_state_dict(json.loads(state))
            trained += [group.index for group in await anext(stream.batches(8))]
            state = json.dumps(stream.state_dict())
        await soon(lambda: not replica.simulated.sequences)

    assert sorted(trained) == list(range(24)) != trained


async def test_ranks_get_their_own_shares_of_the_prompts(run):
    streams = [run.rollouts(["Hi"] * 7, rank=rank, world_size=3, max_tokens=1) for rank in range(3)]

    assert [sorted([group.index async for group in stream]) for stream in streams] == [
        [0, 3, 6],
        [1, 4],
        [2, 5],
    ]


async def test_the_blocking_stream_does_the_same(rig, replica, fleet):
    def train():
        with Fleet._from_api(rig.operator, url=rig.gateway.url) as blocking:
            run = blocking.begin(model(0))
            with run.rollouts(["Hi"] * 5, max_tokens=1, reward=lambda _: 1) as stream:
                first = next(stream)
                return [1, *map(len, stream.batches(3))], first.rewards, stream.state_dict()["own"]["pending"]

    assert await asyncio.to_thread(train) == ([1, 3, 1], [1.0], [])
