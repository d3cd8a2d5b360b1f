"""`TrajectoryQueue`, which is the same class whether its index is in this process or in a Ray actor."""

import contextlib
import copy
import os
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, Self

from rollout_fleet.queue import arguments, group_rows, reader, samplers
from rollout_fleet.queue.arguments import MAX_CALL_ROWS, Version
from rollout_fleet.queue.backend import FolderBackend
from rollout_fleet.queue.batch import Batch
from rollout_fleet.queue.connection import LEASE_SECONDS, Connection
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import freeing, partitions
from rollout_fleet.queue.messages import Key, QueueStats, ReadRequest
from rollout_fleet.queue.samplers import Sampler
from rollout_fleet.queue.storage.stores import Store
from rollout_fleet.runtime import randomness
from rollout_fleet.trajectories.trajectory import Group

DEFAULT_PARTITION = "default"


class TrajectoryQueue:
    """A queue of rows that gain fields over time, and that each named task reads once.

    A handle works on one partition, and is safe across threads. It can be pickled, to give another process
    the same queue.
    """

    TRAJECTORY_FIELDS = group_rows.FIELDS

    _batches: weakref.WeakSet[Batch] | None = None
    """Set only in a handle from `partition`. That borrows its connection, so it closes just these batches."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        max_rows: int | None = None,
        max_bytes: int | None = None,
        free_after: str | Iterable[str] | None = None,
        lease_seconds: float = LEASE_SECONDS,
        payloads: Store | None = None,
    ) -> None:
        """Opens the queue in `folder`, or makes it. A setting that is left out stays as the queue has it."""
        settings = arguments.build_settings(payloads, max_rows, max_bytes, free_after)
        lease_seconds = arguments.lease_seconds(lease_seconds)
        self._connection = Connection(FolderBackend(folder), payloads, lease_seconds)
        self._partition = DEFAULT_PARTITION
        try:
            self._connection.backend.run(partitions.configure, settings)
        except BaseException:
            self.close()
            raise

    @classmethod
    def _from_connection(cls, connection: Connection, partition: str = DEFAULT_PARTITION) -> Self:
        queue = cls.__new__(cls)
        queue._connection = connection
        queue._partition = partition
        return queue

    def __reduce__(self) -> tuple[object, ...]:
        return self._from_connection, (copy.copy(self._connection), self._partition)

    def partition(self, name: str) -> Self:
        """Returns a handle on another partition. Closing it only releases the batches that it gave."""
        view = self._from_connection(self._connection, arguments.name("A partition's name", name))
        view._batches = weakref.WeakSet()
        return view

    def partitions(self) -> list[str]:
        """Returns the partitions that have been written to since they were last cleared."""
        return self._connection.backend.run(partitions.names)

    def put(
        self,
        fields: Mapping[str, Any],
        *,
        ids: Iterable[Key] | None = None,
        groups: Iterable[Key] | None = None,
        group_size: int | None = None,
        versions: Version | Iterable[Version] | None = None,
        timeout: float | None = None,
    ) -> list[Key]:
        """Makes rows, or gives more fields to those that exist, all or none. Returns the rows' ids.

        Each field is a column with an item for each row. A row's field cannot get another value later.
        """
        seconds = arguments.timeout(timeout)
        encoded, rows = arguments.encode_fields(fields)
        write = arguments.build_write(
            self._partition, rows, ids=ids, groups=groups, group_size=group_size, versions=versions
        )
        self._connection.write(write, encoded, seconds)
        return write.keys

    def put_groups(
        self,
        groups: Iterable[Group],
        *,
        ids: Iterable[Key] | None = None,
        with_rewards: bool | None = None,
        timeout: float | None = None,
    ) -> list[Key]:
        """Makes a row of each trajectory, with `TRAJECTORY_FIELDS`. Takes and returns the groups' ids."""
        seconds = arguments.timeout(timeout)
        listed = list(groups)
        if not all(isinstance(group, Group) for group in listed):
            raise TypeError("Give a list of groups, as generate() and a stream's batches() return.")
        keys = arguments.unique_ids(ids, len(listed))
        for write, fields in group_rows.from_groups(self._partition, listed, keys, with_rewards):
            self._connection.write(write, fields, seconds)
        return keys

    def get(
        self,
        task: str,
        fields: str | Iterable[str],
        size: int,
        *,
        min_size: int | None = None,
        sampler: Sampler | None = None,
        version: Version | None = None,
        max_staleness: int | None = None,
        holding: Iterable[Batch] | None = None,
        timeout: float | None = None,
    ) -> Batch | None:
        """Waits for rows that have `fields` and that `task` has not had, and leases them.

        Returns None once the partition is finished and the task has had all of it, but for the batches
        that the caller is `holding`. By default, those are the ones that this thread took.
        """
        seconds = arguments.timeout(timeout)
        request = self._build_read(
            task,
            fields,
            size,
            min_size=min_size,
            sampler=sampler,
            version=version,
            max_staleness=max_staleness,
            holding=holding,
        )
        batch = reader.read(self._connection, request, sampler if callable(sampler) else None, seconds)
        if batch and self._batches is not None:
            self._batches.add(batch)
        return batch

    def finish(self) -> None:
        """Says that no new rows will come, so readers get what is left, and then None.

        Rows can still gain fields.
        """
        self._connection.backend.run(partitions.finish, self._partition)

    def stats(self) -> QueueStats:
        """Returns how many rows the partition holds, and how far each task has come with them."""
        return self._connection.backend.run(partitions.stats, self._partition)

    def clear(self) -> None:
        """Deletes the partition's rows and values, and all memory of them. It can then be used anew."""
        garbage = self._connection.backend.run(freeing.clear, self._partition)
        self._connection.sweeper.add(garbage)

    def close(self, *, delete: bool = False) -> None:
        """Releases this handle's batches, thread and files. `delete` also deletes the queue for everyone."""
        if delete or self._batches is None:
            self._connection.close(delete)
            return
        for batch in list(self._batches):
            with contextlib.suppress(QueueError):  # the lease then runs out
                batch.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _build_read(
        self,
        task: str,
        fields: str | Iterable[str],
        size: int,
        *,
        min_size: int | None = None,
        sampler: Sampler | None,
        version: Version | None,
        max_staleness: int | None = None,
        holding: Iterable[Batch] | None,
    ) -> ReadRequest:
        wanted = arguments.names("A field's name", fields)
        if not wanted:
            raise ValueError("Name one or more fields to read.")
        if max_staleness is not None and version is None:
            raise ValueError("max_staleness needs version: the last one that the trainer has published.")
        in_groups, balanced = samplers.describe(sampler, wanted)
        return ReadRequest(
            self._partition,
            arguments.name("A task's name", task),
            wanted,
            size=arguments.count("size", size, most=MAX_CALL_ROWS),
            min_size=arguments.count("min_size", size if min_size is None else min_size, most=size),
            token=randomness.token_hex(16),
            lease_seconds=self._connection.lease_seconds,
            version=None if version is None else arguments.stamp(version),
            max_staleness=arguments.max_staleness(max_staleness),
            in_groups=in_groups,
            balanced=balanced,
            holding=self._held_tokens(task, holding),
        )

    def _held_tokens(self, task: str, holding: Iterable[Batch] | None) -> list[str]:
        if holding is None:
            return self._connection.tokens_held_by_caller(self._partition, task)
        batches = list(holding)
        if not all(isinstance(batch, Batch) for batch in batches):
            raise TypeError(f"holding must be a list of batches, but it is {holding!r:.80}.")
        return [batch._lease.token for batch in batches if not batch._outcome]
