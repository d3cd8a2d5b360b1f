"""Experts that are saved fused, for an engine that reads them one by one, and the other way round."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from rollout_fleet.protocol.engine import Layout
from rollout_fleet.tensors.experts import find_recipes
from rollout_fleet.tensors.tensor import TensorSpec
from rollout_fleet.weights.checks.fit import check_finite, check_fit
from rollout_fleet.weights.errors import BadWeights
from tests.support.models.toy_weights import LAYOUT, save_toy


def both_ways(experts, inner=2, hidden=3):
    random = np.random.default_rng(0)
    gate_up, down = random.random((experts, 2 * inner, hidden)), random.random((experts, hidden, inner))
    parts = {"gate_proj": gate_up[:, :inner], "up_proj": gate_up[:, inner:], "down_proj": down}
    single = {f"mlp.experts.{n}.{part}.weight": all[n] for part, all in parts.items() for n in range(experts)}
    return {"mlp.experts.gate_up_proj": gate_up, "mlp.experts.down_proj": down}, single


def check(saved, wanted):
    shapes = {name: each.shape for name, each in wanted.items()}
    layout = Layout(shapes, frozenset(shapes), frozenset(shapes))
    check_fit({name: TensorSpec("F64", each.shape) for name, each in saved.items()}, layout)
    return layout


@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, -1]))
def test_either_way_gives_the_other_exactly(experts, inner, hidden, order):
    saved, wanted = both_ways(experts, inner, hidden)[::order]
    check(saved, wanted)
    recipes = find_recipes(wanted, {name: each.shape for name, each in saved.items()})

    for name, expected in wanted.items():
        cuts = [saved[source].ravel()[start:end] for source, start, end in recipes[name].cuts]
        assert np.array_equal(np.concatenate(cuts).reshape(recipes[name].shape), expected)


@pytest.mark.parametrize(
    ("saved", "wanted", "fault"),
    [
        (both_ways(3)[0], both_ways(2)[1], "more experts"),
        (both_ways(2)[0], both_ways(3)[1], "lacks tensor mlp.experts.2"),
        (both_ways(3)[1], both_ways(2)[0], r"has shape \[3, 3, 2\]"),
        ({n: t.swapaxes(1, 2) for n, t in both_ways(2, 2, 2)[0].items()}, both_ways(2, 2, 2)[1], "has shape"),
        (both_ways(2)[0] | both_ways(2)[1], both_ways(2)[1], "does not have"),
    ],
)
def test_experts_that_do_not_fit_are_refused(saved, wanted, fault):
    with pytest.raises(BadWeights, match=fault):
        check(saved, wanted)


def test_a_nan_is_found_in_whichever_way_it_is_saved():
    with pytest.raises(BadWeights, match="down_proj holds a NaN"):
        check_finite(
            "mlp.experts.down_proj", TensorSpec("F64", (1,)), np.array([np.nan]), check(*both_ways(2))
        )


@pytest.mark.virtual_time
async def test_routed_experts_reach_the_trainer_even_for_an_answer_long_enough_to_continue(rig, tmp_path):
    await rig.add_replica(layout=replace(LAYOUT, returns_experts=True), step_seconds=0)
    fleet = await rig.add_gateway()
    run = await fleet.begin(save_toy(tmp_path / "1"))
    ((trajectory,),) = [group async for group in run.rollouts([[3, 4]], max_tokens=200)]

    assert trajectory.metadata["routed_experts"].ravel().tolist() == [
        n % 8 for n in trajectory.token_ids[:-1]
    ]
