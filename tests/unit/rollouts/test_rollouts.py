"""The rollout stream, from a real run through a real gateway and agents. The engines are simulated."""

import asyncio
import itertools
import json
import random
import shutil
import threading
from collections import Counter

import pytest
import torch

from rollout_fleet import Fenced, Fleet, FleetError, SyncFailed, WeightVersion
from rollout_fleet.api.rollout_replica import FleetState
from tests.support.models.toy_serving import assert_true_labels, model
from tests.support.models.toy_tokens import text_of
from tests.support.waiting import soon

SLOTS = 8


@pytest.fixture
async def replica(rig):
    return await rig.add_replica(slots=SLOTS, step_seconds=0.001)


@pytest.fixture
async def run(rig, fleet):
    return await fleet.begin(model(0))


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
    run = await (await rig.add_gateway()).begin(model(0))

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


async def cancelled(_):
    raise asyncio.CancelledError


def fail(_):
    raise KeyError("answer")


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"reward": fail}, KeyError, "answer"),
        ({"keep": fail}, KeyError, "answer"),
        ({"reward": lambda _: exit()}, RuntimeError, "SystemExit"),
        ({"reward": lambda _: None}, ValueError, "finite number, but it is None"),
        ({"reward": lambda _: float("nan")}, ValueError, "finite number"),
        ({"episode": lambda _: None}, TypeError, "must be an async function"),
        ({"reward": cancelled}, RuntimeError, "CancelledError"),
        ({"extra_body": {"use_beam_search": True}}, FleetError, "Beam search"),
    ],
)
async def test_an_error_reaches_the_trainer_and_its_prompt_is_not_lost(run, options, error, cause):
    stream = run.rollouts(["Hi"], **{"max_tokens": 1} | options)
    with pytest.raises(error, match=cause) as raised:
        await anext(stream)

    assert raised.value.__notes__ == ["This was for prompt 0 of the stream."]
    assert stream.state_dict()["own"]["pending"] == [0]


async def test_the_stream_goes_on_after_a_bad_prompt(run):
    batches = run.rollouts(["a", "", "c"], max_tokens=1).batches(3)
    with pytest.raises(ValueError, match="Prompt 1 must be"):
        await anext(batches)

    assert sorted(group.index for group in await anext(batches)) == [0, 2]


@pytest.mark.parametrize(
    ("prompts", "options", "cause"),
    [
        ("Hi", {}, "Put one prompt in a list"),
        ([], {"max_staleness": -1}, "0 or more"),
        ([], {"group_size": 0}, "1 or more"),
        ([], {"rank": 1}, "both rank and world_size"),
        ([], {"rank": 2, "world_size": 2}, "rank must be"),
        ([], {"reward": 1.0}, "must be a function"),
        ([], {"on_error": "ignore"}, "on_error must be"),
        ([], {"temprature": 1}, "temprature"),
    ],
)
async def test_a_bad_argument_is_refused_at_once(run, prompts, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        run.rollouts(prompts, **options)


async def test_a_publish_that_fails_while_the_stream_waits_for_it_raises_and_the_next_one_lands(run):
    stream = run.rollouts(itertools.repeat("Hi"), max_staleness=0, max_tokens=2)
    await anext(stream.batches(2))
    await run.publish(model(1) | {"model.norm.weight": torch.full((4,), torch.nan)}, version=1)
    with pytest.raises(SyncFailed, match="NaN"):
        await anext(stream.batches(2))

    await run.publish(model(2), version=2)
    assert {group[0].versions[-1].version for group in await anext(stream.batches(2))} == {2}


async def test_a_stream_that_meets_a_later_epoch_is_fenced(run, replica, save_weights):
    await replica.swap(save_weights(5, version=WeightVersion(2, 0)))

    with pytest.raises(Fenced, match="epoch 2"):
        await anext(run.rollouts(["Hi"], max_tokens=1))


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


@pytest.mark.parametrize("hindrance", ["Abort", "Keep", "slow sync"])
async def test_a_samples_time_stands_still_through_a_pause_or_a_sync(run, replica, hindrance):
    if hindrance == "slow sync":
        replica.simulated.may_load.clear()
        await run.publish(model(1), version=1)
    else:
        await replica.direct(state=FleetState.PAUSED, pause_policy=hindrance)
    waiting = asyncio.create_task(anext(run.rollouts(["Hi"], max_tokens=1, max_staleness=0, timeout=0.4)))
    await asyncio.sleep(0.55)
    replica.simulated.may_load.set()
    await replica.direct(state=FleetState.SERVING)

    assert (await waiting)[0].finish_reason == "length"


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


async def test_an_episode_carries_token_ids_masks_its_tools_and_stays_on_one_replica(rig):
    for _ in range(3):
        await rig.add_replica()
    run = await (await rig.add_gateway()).begin(model(0))

    async def use_tools(episode):
        first = await episode.generate(max_tokens=2)
        await episode.append("ok")
        await episode.append(torch.tensor([9]))
        await episode.generate()
        episode.metadata["first"] = first
        return 0.5

    groups = [
        group
        async for group in run.rollouts([[n] for n in range(1, 7)], episode=use_tools, max_tokens=3, seed=0)
    ]
    trajectory = min(groups, key=lambda group: group.index)[0]
    first, version = trajectory.metadata["first"], WeightVersion(1, 0)

    assert trajectory.token_ids[:6] == [1, *first.token_ids, ord("o"), ord("k"), 9]
    assert trajectory.loss_mask == [False, True, True, False, False, False, True, True, True]
    assert trajectory.versions == [version if sampled else None for sampled in trajectory.loss_mask]
    assert [logprob < 0 for logprob in trajectory.logprobs] == trajectory.loss_mask
    assert (trajectory.reward, trajectory.text.startswith(first.text + "ok")) == (0.5, True)
    requests = [list(replica.simulated.requests) for replica in rig.replicas]
    assert all(set(Counter(each["prompt"][0] for each in seen).values()) <= {2} for seen in requests)
    assert len({each["seed"] for seen in requests for each in seen}) == 12


async def test_an_episode_that_fills_the_context_ends_with_length(run, replica):
    replica.simulated.max_model_len = 10

    async def go_on(episode):
        while (await episode.generate(max_tokens=4)).token_ids:
            await episode.append([5])

    (trajectory,) = await anext(run.rollouts([[1]], episode=go_on))

    assert (sum(trajectory.loss_mask), trajectory.finish_reason) == (8, "length")


async def test_the_blocking_stream_does_the_same(rig, replica, fleet):
    def train():
        with Fleet.from_api(rig.operator, url=rig.gateway.url) as blocking:
            run = blocking.begin(model(0))
            with run.rollouts(["Hi"] * 5, max_tokens=1, reward=lambda _: 1) as stream:
                first = next(stream)
                return [1, *map(len, stream.batches(3))], first.rewards, stream.state_dict()["own"]["pending"]

    assert await asyncio.to_thread(train) == ([1, 3, 1], [1.0], [])
