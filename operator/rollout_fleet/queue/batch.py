"""`Batch`: the values of some rows, and the lease on those rows."""

import contextlib
import math
from collections.abc import Iterator, KeysView, Mapping
from typing import TYPE_CHECKING, Any, Self

from rollout_fleet.queue import arguments, group_rows
from rollout_fleet.queue.connection import Connection, HeldLease
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import leases
from rollout_fleet.queue.messages import Grant, WriteRequest
from rollout_fleet.queue.storage.tensor_dicts import to_tensordict
from rollout_fleet.trajectories.trajectory import Group

if TYPE_CHECKING:
    from tensordict import TensorDict


class Batch:
    """The rows that `TrajectoryQueue.get` has leased, as a column for each field.

    `with batch` acknowledges the rows if the block succeeds, and releases them if it raises.
    """

    def __init__(
        self, connection: Connection, lease: HeldLease, grant: Grant, fields: dict[str, Any]
    ) -> None:
        self.ids = list(grant.keys)
        self.group_ids = grant.groups
        self.versions = grant.versions
        """For each row, the number of the oldest version in its group."""
        self._connection = connection
        self._lease = lease
        self._keys = grant.keys
        """The ids again, since the user may change the public list."""
        self._fields = fields
        self._outcome: str | None = None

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
        """A batch is true even with no rows, since a rank's empty share is not the end of its reading."""
        return True

    def __repr__(self) -> str:
        task = self._lease.request.task
        return f"<Batch of {len(self)} rows for task {task!r}: {', '.join(self._fields)}>"

    def write(self, fields: Mapping[str, Any]) -> None:
        """Gives the batch's rows more fields. It never waits for room."""
        self._check_open("written to")
        encoded, rows = arguments.encode_fields(fields)
        if rows != len(self):
            raise ValueError(f"The batch has {len(self)} rows, but these fields have {rows}.")
        write = WriteRequest(self._lease.request.partition, self._keys, token=self._lease.token)
        self._connection.write(write, encoded, math.inf)

    def ack(self) -> None:
        """Marks the rows as done for the task. Raises `LeaseLost` if they were put back meanwhile."""
        if self._outcome == "acknowledged":
            return
        self._check_open("acknowledged")
        try:
            garbage = self._connection.backend.run(leases.acknowledge, self._lease.token)
        finally:
            self._connection.stop_renewing(self._lease)
        self._outcome = "acknowledged"
        self._connection.sweeper.add(garbage)

    def release(self) -> None:
        """Puts the rows back for the task's next read."""
        if self._outcome:
            return
        self._outcome = "released"
        self._connection.stop_renewing(self._lease)
        self._connection.backend.run(leases.release, [self._lease.token])

    def to_tensordict(self) -> "TensorDict":
        """Returns the columns as a TensorDict, in which numbers and arrays have become tensors."""
        return to_tensordict(self._fields, len(self))

    def to_groups(self, reward: str = "reward") -> list[Group]:
        """Returns the groups that a stream or `put_groups` wrote, with their rewards from the field `reward`.

        The batch must have been read with `TRAJECTORY_FIELDS`.
        """
        fields = self._fields if reward == "reward" else self._fields | {"reward": self[reward]}
        _, readers_version = self._lease.request.version or (None, None)
        return group_rows.to_groups(fields, self.group_ids, self.versions, readers_version)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            with contextlib.suppress(QueueError):  # the lease then runs out, and the block's own error shows
                self.release()
        elif not self._outcome:
            self.ack()

    def _check_open(self, action: str) -> None:
        if self._outcome:
            raise QueueError(f"This batch was {self._outcome}, so it cannot be {action}.")
