"""Episodes of several turns, with tools between them."""

import asyncio
import itertools
import threading
from collections import Counter
from contextvars import ContextVar

import pytest
import torch

from rollout_fleet import WeightVersion
from tests.support.models.toy_serving import model

pytestmark = pytest.mark.virtual_time


async def test_an_episode_carries_token_ids_masks_its_tools_and_stays_on_one_replica(rig):
    for _ in range(3):
        await rig.add_replica()
    fleet = await rig.add_gateway()
    run = await fleet.begin(model(0))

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


async def test_each_sample_has_metadata_of_its_own_and_keeps_its_episodes_reward(run):
    row, numbers = {"prompt": "Hi", "info": {"seen": []}, "lock": threading.Lock()}, itertools.count()

    async def episode(each):
        await each.generate()
        return 0.5

    async def reward(trajectory):
        trajectory.metadata["info"]["seen"].append(next(numbers))
        return trajectory.reward + 1

    group = await anext(run.rollouts([row], group_size=3, max_tokens=1, episode=episode, reward=reward))

    assert sorted(each.metadata["info"]["seen"] for each in group) == [[0], [1], [2]]
    assert row["info"] == group.metadata["info"] == {"seen": []}
    assert [(each.reward, each.metadata["episode_reward"]) for each in group] == [(1.5, 0.5)] * 3


async def test_a_plain_reward_sees_the_context_variables_of_its_own_episode(run):
    sandbox = ContextVar("sandbox")

    async def episode(each):
        sandbox.set(each.prompt[0])
        await asyncio.sleep(0.1 * each.prompt[0])  # so that the rewards take turns on one thread
        await each.generate()

    stream = run.rollouts([[1], [2], [3]], max_tokens=1, episode=episode, reward=lambda _: sandbox.get())

    assert {group.prompt[0]: group[0].reward async for group in stream} == {1: 1, 2: 2, 3: 3}
