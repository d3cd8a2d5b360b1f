"""Swaps on real vLLM in float32, with requests in flight, held against transformers."""

from itertools import groupby

import pytest

from rollout_fleet import WeightVersion
from rollout_fleet.agent.admission.gate import Gate
from rollout_fleet.agent.swap import Swap
from tests.support.generating import PROMPT, sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, logprob_error

OLD, NEW = WeightVersion(0, 0), WeightVersion(1, 1)
SEEDS = {OLD: 0} | {WeightVersion(1, seed): seed for seed in range(1, 11)}
TOKENS = 400


def spans(trajectory):
    return [version for version, _ in groupby(trajectory.versions) if version]


@pytest.fixture
def swap_in_flight(replica, fleet, save_weights):
    """Returns the requests that ran across the swap, and a later one whose prompt was cached before it."""

    async def run(policy, tokens=TOKENS, **fields):
        update = save_weights(1, policy, **fields)
        await replica.offer(update)
        await sample(fleet)
        assert (await sample(fleet)).metadata["cached_tokens"] == 96
        running = await start_generating(fleet, replica, group_size=4, max_tokens=tokens)
        assert (await replica.swap(update)).serving == NEW
        return await running, await sample(fleet)

    return run


def assert_cold(trajectory):
    assert spans(trajectory) == [NEW]
    assert trajectory.metadata["cached_tokens"] == 0
    assert logprob_error(trajectory, SEEDS) < TOLERANCE


async def test_recompute_gives_each_token_the_logprob_of_its_label(swap_in_flight):
    group, later = await swap_in_flight("Recompute")

    for trajectory in group:
        assert (spans(trajectory), len(trajectory.sampled_ids)) == ([OLD, NEW], TOKENS)
        assert logprob_error(trajectory, SEEDS) < TOLERANCE
    assert_cold(later)


async def test_drain_finishes_requests_on_the_old_weights(swap_in_flight):
    group, later = await swap_in_flight("Drain")

    for trajectory in group:
        assert (spans(trajectory), len(trajectory.sampled_ids)) == ([OLD], TOKENS)
        assert logprob_error(trajectory, SEEDS) < TOLERANCE
    assert_cold(later)


async def test_drain_recomputes_what_is_left_at_its_deadline(swap_in_flight, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.swap.DRAIN_SHARE", 0.001)
    group, later = await swap_in_flight("Drain", timeout=60)

    for trajectory in group:
        assert spans(trajectory) == [OLD, NEW]
        assert logprob_error(trajectory, SEEDS) < TOLERANCE
    assert_cold(later)


async def test_abort_returns_the_partial_tokens(swap_in_flight):
    group, later = await swap_in_flight("Abort", tokens=3000)

    for trajectory in group:
        assert (trajectory.finish_reason, spans(trajectory)) == ("abort", [OLD])
        assert 0 < len(trajectory.sampled_ids) < 3000
        assert logprob_error(trajectory, SEEDS) < TOLERANCE
    assert_cold(later)


async def test_keep_finishes_requests_with_two_spans_on_their_old_kv(swap_in_flight):
    group, later = await swap_in_flight("Keep")

    for trajectory in group:
        assert (spans(trajectory), trajectory.finish_reason) == ([OLD, NEW], "length")
        assert logprob_error(trajectory, SEEDS) > 0.1
    assert_cold(later)


async def test_ten_swaps_under_keep_never_show_a_new_request_old_kv(replica, fleet, save_weights):
    running = await start_generating(fleet, replica, group_size=2)
    for seed in range(1, 11):
        await replica.swap(save_weights(seed, "Keep"))
        trajectory = await sample(fleet, PROMPT)
        assert spans(trajectory) == [WeightVersion(1, seed)]
        assert logprob_error(trajectory, SEEDS) < TOLERANCE
    running.cancel()


@pytest.mark.parametrize("policy", ["Recompute", "Drain", "Abort", "Keep"])
async def test_the_checks_above_fail_without_the_reset_and_the_salt(swap_in_flight, monkeypatch, policy):
    async def skip_reset(self):
        pass

    monkeypatch.setattr(Swap, "_reset_cache", skip_reset)
    monkeypatch.setattr(Gate, "renew_salt", lambda self: None)
    group, later = await swap_in_flight(policy)

    assert later.metadata["cached_tokens"] == 96
    assert logprob_error(later, SEEDS) > 0.1
    if policy == "Recompute":
        assert logprob_error(group[0], SEEDS) > 0.1
