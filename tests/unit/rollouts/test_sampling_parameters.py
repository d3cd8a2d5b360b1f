"""Sampling parameters: the seeds that are sent, and the values that are refused."""

import math

import numpy as np
import pytest
import torch

from rollout_fleet.client.sampling.parameters import check_sampling, fields_of, overridden
from tests.support.models.toy_serving import model

PLACES = [lambda name, value: {name: value}, lambda name, value: {"extra_body": {name: value}}]
anywhere = pytest.mark.parametrize("given", PLACES, ids=["by name", "in extra_body"])


def take_seeds(replica):
    seeds = [request.get("seed") for request in replica.simulated.requests]
    replica.simulated.requests.clear()
    return seeds


@anywhere
async def test_no_seed_comes_twice_among_prompts_samples_and_steps(fleet, replica, given):
    steps = []
    for step in (0, 1, -3, np.int64(0)):
        await fleet.generate([[1]] * 4, group_size=4, max_tokens=1, **given("seed", step))
        steps.append(set(take_seeds(replica)))

    assert len(set.union(*steps)) == 3 * 16
    assert steps[3] == steps[0]
    assert all(0 <= seed < 2**63 for seed in set.union(*steps))


@anywhere
async def test_each_turn_of_each_episode_has_a_seed_of_its_own(rig, fleet, replica, given):
    async def two_turns(episode):
        await episode.generate()
        await episode.generate(extra_body={"priority": 0})

    run = await fleet.begin(model(0))
    take_seeds(replica)
    stream = run.rollouts([[1]] * 2, group_size=3, episode=two_turns, max_tokens=1, **given("seed", 3))

    assert len([group async for group in stream]) == 2
    assert len(set(take_seeds(replica)) - {None}) == 12


async def test_minus_one_is_no_seed_for_any_sample(fleet, replica):
    await fleet.generate([1], group_size=3, max_tokens=1, seed=-1)

    assert take_seeds(replica) == [-1] * 3


@anywhere
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("seed", 3.0),
        ("seed", "3"),
        ("seed", True),
        ("temperature", math.nan),
        ("temperature", torch.tensor(math.nan)),
        ("temperature", "0.5"),
        ("top_p", np.float32("inf")),
        ("top_k", 2**70),
        ("max_tokens", 8.5),
        ("ignore_eos", "no"),
        ("stop", [2]),
        ("stop_token_ids", "</s>"),
        ("chat_template_kwargs", {"budget": object()}),
    ],
)
def test_a_value_that_would_be_misread_is_refused_by_name(given, name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        check_sampling(given(name, value))


@pytest.mark.parametrize(
    ("name", "value"),
    [("n", 4), ("stream", True), ("echo", True), ("prompt", "Hi"), ("logit_bias", {5: -math.inf})],
)
def test_a_field_that_would_be_dropped_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        check_sampling({"extra_body": {name: value}})


def test_numbers_from_arrays_are_taken():
    sampling = {"temperature": np.float32(0.5), "top_p": 1, "stop_token_ids": torch.tensor([2]), "seed": None}
    check_sampling(sampling, np.int64(2))

    assert fields_of(sampling) == {"temperature": 0.5, "top_p": 1, "stop_token_ids": [2], "seed": None}


def test_a_turns_parameters_win_and_the_rest_of_extra_body_stays():
    stream = {"extra_body": {"max_tokens": 9, "cache_salt": "a"}}
    turn = {"max_tokens": 2, "extra_body": {"priority": 1}}

    assert fields_of(overridden(stream, turn)) == {"max_tokens": 2, "cache_salt": "a", "priority": 1}
    assert overridden({"extra_body": {"max_completion_tokens": 9}}, turn) == turn
