"""Trajectories as torch tensors."""

import math

from rollout_fleet import Group, Trajectory, WeightVersion, to_tensors


def trajectory(tokens, reward=None):
    rest = len(tokens) - 1
    return Trajectory(
        token_ids=tokens,
        loss_mask=[False] + [True] * rest,
        logprobs=[0.0] + [-0.5] * rest,
        versions=[None] + [WeightVersion(1, 7)] * rest,
        text="",
        finish_reason="stop",
        reward=reward,
    )


GROUP = Group(prompt=[1], trajectories=[trajectory([1, 2, 3], 1.0), trajectory([1, 4], 0.0)])


def listed(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def test_padded():
    assert listed(GROUP.to_tensors(pad_id=9)) == {
        "input_ids": [[1, 2, 3], [1, 4, 9]],
        "attention_mask": [[True, True, True], [True, True, False]],
        "position_ids": [[0, 1, 2], [0, 1, 0]],
        "loss_mask": [[False, True, True], [False, True, False]],
        "logprobs": [[0, -0.5, -0.5], [0, -0.5, 0]],
        "versions": [[-1, 7, 7], [-1, 7, -1]],
        "rewards": [1, 0],
        "group_ids": [0, 0],
        "cu_seqlens": [0, 3, 5],
    }


def test_packed():
    packed = listed(to_tensors([GROUP, trajectory([5])], packed=True))

    assert (packed["input_ids"], packed["position_ids"]) == ([[1, 2, 3, 1, 4, 5]], [[0, 1, 2, 0, 1, 0]])
    assert (packed["cu_seqlens"], packed["group_ids"]) == ([0, 3, 5, 6], [0, 0, 1])
    assert math.isnan(packed["rewards"][2])


def test_one_trajectory_or_none():
    assert GROUP[1].to_tensors()["input_ids"].tolist() == [[1, 4]]
    assert to_tensors([])["input_ids"].shape == (0, 0)
