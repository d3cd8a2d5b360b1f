"""`Batch`: some rows' values, and the lease on those rows."""

import contextlib
import math
from collections.abc import Iterator, KeysView, Mapping
from typing import TYPE_CHECKING, Any, Self

from rollout_fleet.queue import arguments, group_rows
from rollout_fleet.queue.connection import Connection, Hold
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import leases
from rollout_fleet.queue.messages import Grant, Write
from rollout_fleet.queue.storage.tensor_dicts import to_tensordict
from rollout_fleet.trajectories.trajectory import Group

if TYPE_CHECKING:
    from tensordict import TensorDict


class Batch:
    """Made by `TrajectoryQueue.get`. `with` acknowledges it, or releases it if the block raises."""

    def __init__(self, connection: Connection, hold: Hold, grant: Grant, fields: dict[str, Any]) -> None:
        self.ids = list(grant.keys)
        self.group_ids = grant.groups
        self.versions = grant.versions
        """For each row, the number of the oldest version in its group."""
        self._connection, self._hold, self._keys = connection, hold, grant.keys
        self._fields = fields
        self._ending: str | None = None

    def __getitem__(self, field: str) -> Any:
        if field not in self._fields:
            raise KeyError(f"This batch has the fields {list(self._fields)}, and no {field!r}.")
        return self._fields[field]

    def keys(self) -> KeysView[str]:
        return self._fields.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._keys)

    def __bool__(self) -> bool:
        """True even with no rows, since a rank's empty share is not the end of its reading."""
        return True

    def __repr__(self) -> str:
        return f"<Batch of {len(self)} rows for task {self._hold.ask.task!r}: {', '.join(self._fields)}>"

    def write(self, fields: Mapping[str, Any]) -> None:
        """Gives the batch's rows more fields. It never waits for room."""
        self._check_open("written to")
        encoded, rows = arguments.encode_fields(fields)
        if rows != len(self):
            raise ValueError(f"The batch has {len(self)} rows, but these fields have {rows}.")
        ask = self._hold.ask
        self._connection.write(Write(ask.partition, self._keys, token=ask.token), encoded, math.inf)

    def ack(self) -> None:
        """The task never gets these rows again. Raises `LeaseLost` if they were put back meanwhile."""
        if self._ending != "acknowledged":
            self._check_open("acknowledged")
            try:
                garbage = self._connection.backend.run(leases.acknowledge, self._hold.ask.token)
            finally:
                self._connection.drop(self._hold)
            self._ending = "acknowledged"
            self._connection.sweeper.add(garbage)

    def release(self) -> None:
        """Puts the rows back for the task's next read."""
        if not self._ending:
            self._ending = "released"
            self._connection.drop(self._hold)
            self._connection.backend.run(leases.release, [self._hold.ask.token])

    def to_tensordict(self) -> "TensorDict":
        return to_tensordict(self._fields, len(self))

    def to_groups(self, reward: str = "reward") -> list[Group]:
        """For rows from a stream or `put_groups`, read with `TRAJECTORY_FIELDS`. `reward` names a field."""
        stamp = self._hold.ask.version
        fields = self._fields if reward == "reward" else self._fields | {"reward": self[reward]}
        return group_rows.to_groups(fields, self.group_ids, self.versions, stamp[1] if stamp else None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            with contextlib.suppress(QueueError):  # the lease then runs out, and the block's own error shows
                self.release()
        elif not self._ending:
            self.ack()

    def _check_open(self, action: str) -> None:
        if self._ending:
            raise QueueError(f"This batch was {self._ending}, so it cannot be {action}.")
