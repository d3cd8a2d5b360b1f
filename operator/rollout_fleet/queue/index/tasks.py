"""Keeps a task's unfinished rows true to what its reader asks for: its fields, and its oldest version."""

import json
from itertools import product
from typing import NamedTuple

import msgspec

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import freeing, leases, partitions, prompts, trainers
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LIVE
from rollout_fleet.queue.messages import Ask, LastAsk

_WORKER_HAS_ENDED = (
    "A task that gives the rows more fields reached the end before the trainer's first read. Let the trainer "
    "read while that task runs."
)


class Task(NamedTuple):
    id: int
    part: int
    trainers: tuple[int, ...] = ()
    """The tasks that count as the trainer of the partition's streams."""

    @property
    def is_trainer(self) -> bool:
        return self.id in self.trainers


def prepare(ledger: QueueIndex, ask: Ask) -> Task:
    task = _note_ask(ledger, _find(ledger, ask), ask)
    leases.tidy(ledger, task.id, ask.seat)
    if task.trainers:
        _hold_streams_limits(ledger, task, ask)
    if ask.version and ask.max_staleness is not None:
        epoch, version = ask.version
        if stale := _older_runs(ledger, task.id, ask, epoch, version - ask.max_staleness):
            freeing.finish_runs(ledger, task.id, stale, "stale")
    return task


def _note_ask(ledger: QueueIndex, task: Task, ask: Ask) -> Task:
    """Keeps what the partition's streams, if it has any, need to know of this read."""
    has_streams = ledger.value(
        "SELECT 1 FROM writers WHERE part_name = ? AND name IS NOT NULL", ask.partition
    )
    if not (has_streams or ledger.value("SELECT 1 FROM prompts WHERE part = ? LIMIT 1", task.part)):
        return task
    last = LastAsk(
        ask.size * (ask.seat.ranks if ask.seat else 1), ask.in_groups, ask.version, ask.max_staleness
    )
    with prompts.following_trainer(ledger, task.part):
        ledger.run(
            "UPDATE tasks SET last_ask = ?1 WHERE id = ?2 AND last_ask IS NOT ?1",
            *(msgspec.json.encode(last).decode(), task.id),
        )
    task = task._replace(trainers=tuple(trainers.find(ledger, task.part)))
    unread = "UPDATE writers SET is_read = 1 WHERE part_name = ? AND NOT is_read"
    if task.is_trainer and ledger.run(unread, ask.partition).rowcount:
        ledger.note_change()
    return task


def _find(ledger: QueueIndex, ask: Ask) -> Task:
    part, fields = partitions.find(ledger, ask.partition), sorted(ask.fields)
    found = ledger.run("SELECT id, fields FROM tasks WHERE part = ? AND name = ?", part, ask.task).fetchone()
    if found and json.loads(found[1] or "[]") == fields:
        return Task(found[0], part)

    def missing(table: str) -> str:
        return f"? - (SELECT count(*) FROM pieces WHERE part = ? AND seq = {table}.seq AND field IN {EACH})"

    if found:
        task = found[0]
        ledger.run("UPDATE tasks SET fields = ? WHERE id = ?", fields, task)
        ledger.run(
            f"UPDATE todo SET missing = {missing('todo')} WHERE task = ?", len(fields), part, fields, task
        )
    else:
        task = ledger.run(
            "INSERT INTO tasks (part, name, fields) VALUES (?, ?, ?)", part, ask.task, fields
        ).lastrowid
        ledger.run(
            "INSERT INTO todo SELECT ?, seq, rows, lead, group_size, epoch, version, "
            f"{missing('runs')}, NULL FROM runs WHERE part = ? AND state = {LIVE}",
            *(task, len(fields), part, fields, part),
        )
    return Task(task, part)


def _hold_streams_limits(ledger: QueueIndex, task: Task, ask: Ask) -> None:
    """Gives back to their streams the groups that are too old for the trainer.

    Any task's read does this, so that no worker is handed a group that the trainer would not take.
    """
    limits = ledger.run(
        "SELECT name, epoch, min_version, is_open FROM writers "
        "WHERE part_name = ? AND NOT has_left AND min_version NOTNULL",
        ask.partition,
    ).fetchall()
    for (writer, epoch, min_version, is_open), trainer in product(limits, task.trainers):
        older = _older_runs(ledger, trainer, ask, epoch, min_version)
        if not (stale := prompts.written_by(ledger, task.part, writer, older)):
            continue
        obstacle = _name_rivals(ledger, task.trainers, trainer, stale) if is_open else _WORKER_HAS_ENDED
        if not obstacle:
            for each in task.trainers:
                freeing.finish_runs(ledger, each, stale, "stale")
        elif task.is_trainer:
            raise QueueError(
                f"Partition {ask.partition!r} has groups that are over their stream's max_staleness and "
                f"cannot be sampled again. {obstacle} To read them as they are, close the stream first, or "
                "give it max_staleness=None."
            )


def _name_rivals(ledger: QueueIndex, rivals: tuple[int, ...], behind: int, seqs: list[int]) -> str | None:
    """Returns what to tell the user if another task that may be the trainer has taken some of these runs."""
    names = ledger.run(
        f"SELECT other.name, own.name FROM tasks AS other, tasks AS own WHERE other.id IN {EACH} "
        "AND own.id = ? AND other.id != own.id "
        f"AND ? > (SELECT count(*) FROM todo WHERE task = other.id AND seq IN {EACH} AND +lease IS NULL)",
        *(list(rivals), behind, len(seqs), seqs),
    ).fetchall()
    if not names:
        return None
    return (
        f"Task {names[0][0]!r} has had them, task {names[0][1]!r} has not, and either may be the trainer. "
        "Say which one is: give version= in its get() alone, or name it alone in free_after."
    )


def _older_runs(ledger: QueueIndex, task: int, ask: Ask, epoch: int | None, version: int) -> list[int]:
    """Rows that are not ready count too, so that they take no room while they wait for fields in vain."""
    is_free = (
        "(lease IS NULL OR lease IN (SELECT id FROM leases WHERE task = ?1 AND rank = ?2 AND token IS NULL))"
    )
    return ledger.column(
        "SELECT seq FROM todo INDEXED BY todo_by_version "
        f"WHERE task = ?1 AND version < ?4 AND ifnull(epoch = ?3, 1) AND {is_free} UNION ALL "
        f"SELECT seq FROM todo INDEXED BY todo_by_epoch WHERE task = ?1 AND epoch < ?3 AND {is_free}",
        *(task, ask.seat.rank if ask.seat else None, epoch, version),
    )
