"""Brings a task's list of unfinished rows up to date before each read.

The list must match the fields that the reader asks for, and hold no lease that has run out and no stale row.
"""

import json
from itertools import product
from typing import NamedTuple

import msgspec

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import freeing, leases, partitions, prompts, trainers
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LIVE
from rollout_fleet.queue.messages import LastRead, ReadRequest

_WORKER_HAS_ENDED = (
    "A task that gives the rows more fields reached the end before the trainer's first read. Let the trainer "
    "read while that task runs."
)


class Task(NamedTuple):
    """The task that a read is for."""

    id: int
    part: int
    trainers: tuple[int, ...] = ()
    """The tasks that count as the trainer of the partition's streams."""

    @property
    def is_trainer(self) -> bool:
        return self.id in self.trainers

    @property
    def sets_pace(self) -> bool:
        """Whether it is the one trainer whose reads the streams follow."""
        return self.trainers[:1] == (self.id,)


def prepare(index: QueueIndex, request: ReadRequest) -> Task:
    """Returns the request's task, with its list up to date. The task is made if it is new."""
    task = _ensure(index, request)
    if _has_streams(index, request.partition, task.part):
        task = _record_read(index, task, request)
    leases.expire(index, task.id, request.balanced)
    if task.trainers:
        _return_stale_groups(index, task, request)
    if request.version and request.max_staleness is not None:
        epoch, version = request.version
        if stale := _older_ranges(index, task.id, request, epoch, version - request.max_staleness):
            freeing.finish_ranges(index, task.id, stale, "stale")
    return task


def _ensure(index: QueueIndex, request: ReadRequest) -> Task:
    """Finds or makes the task, and counts anew what its rows lack if it asks for other fields than before."""
    part = partitions.ensure(index, request.partition)
    fields = sorted(request.fields)
    found = index.execute("SELECT id, fields FROM tasks WHERE part = ? AND name = ?", part, request.task)
    task, stored_fields = found.fetchone() or (None, None)

    if task is None:
        task = index.execute(
            "INSERT INTO tasks (part, name, fields) VALUES (?, ?, ?)", part, request.task, fields
        ).lastrowid
        fill_list = (
            "INSERT INTO todo SELECT ?, seq, rows, lead, group_size, epoch, version, "
            f"{_count_missing('runs')}, NULL FROM runs WHERE part = ? AND state = {LIVE}"
        )
        index.execute(fill_list, task, len(fields), part, fields, part)
    elif json.loads(stored_fields or "[]") != fields:
        index.execute("UPDATE tasks SET fields = ? WHERE id = ?", fields, task)
        recount = f"UPDATE todo SET missing = {_count_missing('todo')} WHERE task = ?"
        index.execute(recount, len(fields), part, fields, task)
    return Task(int(task or 0), part)


def _count_missing(table: str) -> str:
    """Returns SQL for how many fields a range of `table` lacks. It takes their number, `part` and names."""
    return f"? - (SELECT count(*) FROM pieces WHERE part = ? AND seq = {table}.seq AND field IN {LIST})"


def _has_streams(index: QueueIndex, partition: str, part: int) -> bool:
    return bool(
        index.value("SELECT 1 FROM writers WHERE part_name = ? AND name IS NOT NULL", partition)
        or index.value("SELECT 1 FROM prompts WHERE part = ? LIMIT 1", part)
    )


def _record_read(index: QueueIndex, task: Task, request: ReadRequest) -> Task:
    """Stores what the partition's streams need to know of this read. Returns the task with the trainers."""
    read = LastRead(request.size * request.ranks, request.in_groups, request.version, request.max_staleness)
    encoded = msgspec.json.encode(read).decode()
    with prompts.following_trainer(index, task.part):
        index.execute("UPDATE tasks SET last_ask = ?1 WHERE id = ?2 AND last_ask IS NOT ?1", encoded, task.id)
    task = task._replace(trainers=tuple(trainers.find(index, task.part)))
    mark_as_read = "UPDATE writers SET is_read = 1 WHERE part_name = ? AND NOT is_read"
    if task.is_trainer and index.execute(mark_as_read, request.partition).rowcount:
        index.note_change()
    return task


def _return_stale_groups(index: QueueIndex, task: Task, request: ReadRequest) -> None:
    """Gives back to their streams the groups that are over those streams' staleness limits.

    Any task's read does this, so that no worker is handed a group that the trainer would not take.
    """
    limits = index.execute(
        "SELECT name, epoch, min_version, is_open FROM writers "
        "WHERE part_name = ? AND NOT has_left AND min_version NOTNULL",
        request.partition,
    ).fetchall()
    for (writer, epoch, min_version, is_open), trainer in product(limits, task.trainers):
        older = _older_ranges(index, trainer, request, epoch, min_version)
        stale = prompts.written_by(index, task.part, writer, older)
        if not stale:
            continue
        obstacle = _explain_rival(index, task.trainers, trainer, stale) if is_open else _WORKER_HAS_ENDED
        if not obstacle:
            for each in task.trainers:
                freeing.finish_ranges(index, each, stale, "stale")
        elif task.is_trainer:
            raise QueueError(
                f"Partition {request.partition!r} has groups that are over their stream's max_staleness and "
                f"cannot be sampled again. {obstacle} To read them as they are, close the stream first, or "
                "give it max_staleness=None."
            )


def _explain_rival(index: QueueIndex, candidates: tuple[int, ...], task: int, seqs: list[int]) -> str | None:
    """Returns what to tell the user if another task that may be the trainer has taken any of these ranges."""
    names = index.execute(
        f"SELECT other.name, own.name FROM tasks AS other, tasks AS own WHERE other.id IN {LIST} "
        "AND own.id = ? AND other.id != own.id "
        f"AND ? > (SELECT count(*) FROM todo WHERE task = other.id AND seq IN {LIST} AND +lease IS NULL)",
        list(candidates),
        task,
        len(seqs),
        seqs,
    ).fetchall()
    if not names:
        return None
    rival, own = names[0]
    return (
        f"Task {rival!r} has had them, task {own!r} has not, and either may be the trainer. "
        "Say which one is: give version= in its get() alone, or name it alone in free_after."
    )


def _older_ranges(
    index: QueueIndex, task: int, request: ReadRequest, epoch: int | None, version: int
) -> list[int]:
    """Returns the task's ranges that are older than this version and that no other reader holds.

    Rows that are not ready count too, so that they take no room while they wait for fields in vain.
    """
    rank = request.balanced.rank if request.balanced else None
    is_free = (
        "(lease IS NULL OR lease IN (SELECT id FROM leases WHERE task = ?1 AND rank = ?2 AND token IS NULL))"
    )
    older = (
        "SELECT seq FROM todo INDEXED BY todo_by_version "
        f"WHERE task = ?1 AND version < ?4 AND ifnull(epoch = ?3, 1) AND {is_free} UNION ALL "
        f"SELECT seq FROM todo INDEXED BY todo_by_epoch WHERE task = ?1 AND epoch < ?3 AND {is_free}"
    )
    return index.column(older, task, rank, epoch, version)
