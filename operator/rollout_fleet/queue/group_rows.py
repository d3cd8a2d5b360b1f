"""Turns groups of trajectories into a queue's rows and back. Each trajectory is one row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.queue import arguments
from rollout_fleet.queue.messages import Key, WriteRequest
from rollout_fleet.queue.storage import columns
from rollout_fleet.trajectories.trajectory import NOT_SAMPLED, Group, Trajectory, version_numbers

FIELDS = ("token_ids", "loss_mask", "logprobs", "versions", "text", "finish_reason", "metadata", "origin")
"""The fields of a trajectory's row. `origin` has whatever else it takes to rebuild the group."""


class _Row(NamedTuple):
    id: str
    group_id: Key
    group: Group
    trajectory: Trajectory


def from_groups(
    partition: str, groups: Sequence[Group], ids: Sequence[Key], with_rewards: bool | None
) -> list[tuple[WriteRequest, dict[str, columns.Encoded]]]:
    """Returns the write that makes the rows, and a second one for the rewards if only some rows have one.

    A reward of None is left for a worker to write, unless `with_rewards` is true.
    """
    rows = [
        _Row(f"{group_id}/{position}", group_id, group, trajectory)
        for group_id, group in zip(ids, groups, strict=True)
        for position, trajectory in enumerate(group)
    ]
    rewards: dict[str, float | None]
    if with_rewards is None:
        rewards = {row.id: row.trajectory.reward for row in rows if row.trajectory.reward is not None}
    else:
        rewards = {row.id: row.trajectory.reward for row in rows if with_rewards}

    fields = _columns(rows)
    if rewards and len(rewards) == len(rows):
        fields["reward"] = list(rewards.values())
    encoded, count = arguments.encode_fields(fields)
    write = arguments.build_write(
        partition,
        count,
        ids=[row.id for row in rows],
        groups=[row.group_id for row in rows],
        group_size=None,
        versions=_row_versions(rows),
    )
    if not rewards or "reward" in fields:
        return [(write, encoded)]
    encoded_rewards, _ = arguments.encode_fields({"reward": list(rewards.values())})
    return [(write, encoded), (WriteRequest(partition, list(rewards)), encoded_rewards)]


def to_groups(
    fields: Mapping[str, Any],
    group_ids: Sequence[Key | None],
    oldest_versions: Sequence[int | None],
    readers_version: int | None,
) -> list[Group]:
    """Returns the groups in a batch's columns. If the reader gave its version, each has its staleness."""
    if absent := [field for field in FIELDS if field not in fields]:
        raise ValueError(f"The batch lacks {absent}. Ask for all of TrajectoryQueue.TRAJECTORY_FIELDS.")
    groups: dict[Key | None, Group] = {}
    for position, (group_id, oldest) in enumerate(zip(group_ids, oldest_versions, strict=True)):
        row = {name: column[position] for name, column in fields.items()}
        if group_id not in groups:
            groups[group_id] = Group(
                prompt=row["origin"]["prompt"],
                trajectories=[],
                index=row["origin"]["index"],
                metadata=row["origin"]["metadata"],
                staleness=_staleness(oldest, readers_version),
            )
        groups[group_id].trajectories.append(_read_trajectory(row))
    return list(groups.values())


def _columns(rows: Sequence[_Row]) -> dict[str, Any]:
    trajectories = [row.trajectory for row in rows]
    return {
        "token_ids": [np.array(each.token_ids, np.int64) for each in trajectories],
        "loss_mask": [np.array(each.loss_mask, np.bool_) for each in trajectories],
        "logprobs": [np.array(each.logprobs, np.float64) for each in trajectories],
        "versions": [np.array(version_numbers(each), np.int64) for each in trajectories],
        "text": [each.text for each in trajectories],
        "finish_reason": [each.finish_reason for each in trajectories],
        "metadata": [each.metadata for each in trajectories],
        "origin": [_origin(row.group, row.trajectory) for row in rows],
    }


def _origin(group: Group, trajectory: Trajectory) -> dict[str, Any]:
    epochs = [version.epoch for version in trajectory.versions if version]
    oldest = trajectory.oldest_version
    return {
        "index": group.index,
        "prompt": group.prompt,
        "metadata": group.metadata,
        "epochs": epochs if len(set(epochs)) > 1 else epochs[:1],  # of each sampled token, or one for all
        "oldest": (oldest.epoch, oldest.version) if oldest else None,
    }


def _row_versions(rows: Sequence[_Row]) -> list[WeightVersion] | None:
    """Returns the oldest version of each row, or None if no row has any."""
    oldest = [_oldest_version(row.trajectory) for row in rows]
    # An episode that sampled nothing has no version. It gets the newest, so as not to age its group.
    newest = max(filter(None, oldest), default=None)
    return [each or newest for each in oldest] if newest else None


def _oldest_version(trajectory: Trajectory) -> WeightVersion | None:
    return min(filter(None, {trajectory.oldest_version, *trajectory.versions}), default=None)


def _staleness(oldest: int | None, readers_version: int | None) -> int | None:
    return None if oldest is None or readers_version is None else max(0, readers_version - oldest)


def _read_trajectory(row: Mapping[str, Any]) -> Trajectory:
    oldest = row["origin"]["oldest"]
    return Trajectory(
        token_ids=row["token_ids"].tolist(),
        loss_mask=row["loss_mask"].tolist(),
        logprobs=row["logprobs"].tolist(),
        versions=_read_versions(row["versions"].tolist(), row["origin"]["epochs"]),
        text=row["text"],
        finish_reason=row["finish_reason"],
        metadata=row["metadata"],
        reward=None if row.get("reward") is None else float(row["reward"]),
        oldest_version=WeightVersion(*oldest) if oldest else None,
    )


def _read_versions(numbers: list[int], epochs: list[int]) -> list[WeightVersion | None]:
    """Returns each token's version. Tokens share one object for each version, as there are few of those."""
    shared = {
        (epoch, number): WeightVersion(epoch, number) for epoch in set(epochs) for number in set(numbers)
    }
    token_epochs = iter(epochs if len(epochs) > 1 else epochs * len(numbers))
    return [None if number == NOT_SAMPLED else shared[next(token_epochs), number] for number in numbers]
