"""Groups of trajectories as a queue's rows, one row for each trajectory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.queue import arguments
from rollout_fleet.queue.messages import Key, Write
from rollout_fleet.queue.storage import columns
from rollout_fleet.trajectories.trajectory import Group, Trajectory

FIELDS = ("token_ids", "loss_mask", "logprobs", "versions", "text", "finish_reason", "metadata", "origin")
"""`origin` has what else it takes to make the group again."""


def from_groups(
    partition: str, groups: Sequence[Group], ids: Sequence[Key], with_rewards: bool | None
) -> list[tuple[Write, dict[str, columns.Encoded]]]:
    """Returns the write of the rows. If only some of them have a reward, a second write gives them that.

    A reward of None is left for a worker to write, unless `with_rewards` is true.
    """
    rows = [
        (key, place, group, each)
        for key, group in zip(ids, groups, strict=True)
        for place, each in enumerate(group)
    ]
    trajectories = [each for *_, each in rows]
    fields: dict[str, Any] = {
        "token_ids": [np.array(each.token_ids, np.int64) for each in trajectories],
        "loss_mask": [np.array(each.loss_mask, np.bool_) for each in trajectories],
        "logprobs": [np.array(each.logprobs, np.float64) for each in trajectories],
        "versions": [
            np.array([v.version if v else -1 for v in each.versions], np.int64) for each in trajectories
        ],
        "text": [each.text for each in trajectories],
        "finish_reason": [each.finish_reason for each in trajectories],
        "metadata": [each.metadata for each in trajectories],
        "origin": [_origin(group, each) for _, _, group, each in rows],
    }
    rewards = {
        f"{key}/{place}": each.reward
        for key, place, _, each in rows
        if (each.reward is not None if with_rewards is None else with_rewards)
    }
    if rewards and len(rewards) == len(rows):
        fields["reward"] = [each.reward for each in trajectories]
    encoded, count = arguments.encode_fields(fields)
    oldest = [_oldest(each) for each in trajectories]
    # An episode that sampled nothing has no version, and must not age its group.
    newest = max(filter(None, oldest), default=None)
    write = arguments.build_write(
        partition,
        count,
        [f"{key}/{place}" for key, place, _, _ in rows],
        [key for key, *_ in rows],
        None,
        [each or newest for each in oldest] if newest else None,
    )
    if not rewards or "reward" in fields:
        return [(write, encoded)]
    some, _ = arguments.encode_fields({"reward": list(rewards.values())})
    return [(write, encoded), (Write(partition, list(rewards)), some)]


def _oldest(trajectory: Trajectory) -> WeightVersion | None:
    return min(filter(None, {trajectory.oldest_version, *trajectory.versions}), default=None)


def _origin(group: Group, trajectory: Trajectory) -> dict[str, Any]:
    epochs = [version.epoch for version in trajectory.versions if version]
    oldest = trajectory.oldest_version
    return {
        "index": group.index,
        "prompt": group.prompt,
        "metadata": group.metadata,
        "epochs": epochs if len(set(epochs)) > 1 else epochs[:1],
        "oldest": (oldest.epoch, oldest.version) if oldest else None,
    }


def to_groups(
    fields: Mapping[str, Any],
    group_ids: Sequence[Key | None],
    oldest: Sequence[int | None],
    version: int | None,
) -> list[Group]:
    """With the reader's `version`, each group has its staleness."""
    if absent := [field for field in FIELDS if field not in fields]:
        raise ValueError(f"The batch lacks {absent}. Ask for all of TrajectoryQueue.TRAJECTORY_FIELDS.")
    groups: dict[Key | None, Group] = {}
    for row, (key, origin, age) in enumerate(zip(group_ids, fields["origin"], oldest, strict=True)):
        if key not in groups:
            groups[key] = Group(
                prompt=origin["prompt"],
                trajectories=[],
                index=origin["index"],
                metadata=origin["metadata"],
                staleness=None if version is None or age is None else max(0, version - age),
            )
        groups[key].trajectories.append(_trajectory({name: fields[name][row] for name in fields}))
    return list(groups.values())


def _trajectory(row: Mapping[str, Any]) -> Trajectory:
    numbers, epochs, oldest = row["versions"].tolist(), row["origin"]["epochs"], row["origin"]["oldest"]
    named = {
        (epoch, number): WeightVersion(epoch, number) for epoch in set(epochs) for number in set(numbers)
    }
    each_epoch = iter(epochs if len(epochs) > 1 else epochs * len(numbers))
    return Trajectory(
        token_ids=row["token_ids"].tolist(),
        loss_mask=row["loss_mask"].tolist(),
        logprobs=row["logprobs"].tolist(),
        versions=[None if number < 0 else named[next(each_epoch), number] for number in numbers],
        text=row["text"],
        finish_reason=row["finish_reason"],
        metadata=row["metadata"],
        reward=None if row.get("reward") is None else float(row["reward"]),
        oldest_version=WeightVersion(*oldest) if oldest else None,
    )
