"""Keeps a task's unfinished rows true to what its reader asks for: its fields, and its oldest version."""

import json
from typing import NamedTuple

from rollout_fleet.trajectories.queue.ledger import freeing, leases, partitions
from rollout_fleet.trajectories.queue.ledger.database import EACH, Ledger
from rollout_fleet.trajectories.queue.ledger.schema import LIVE
from rollout_fleet.trajectories.queue.messages import Ask


class Task(NamedTuple):
    id: int
    part: int


def prepare(ledger: Ledger, ask: Ask) -> Task:
    task = _find(ledger, ask)
    leases.tidy(ledger, task.id, ask.seat)
    if ask.version and ask.max_staleness is not None:
        _skip_stale(ledger, task, ask, ask.version[0], ask.version[1] - ask.max_staleness)
    return task


def _find(ledger: Ledger, ask: Ask) -> Task:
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


def _skip_stale(ledger: Ledger, task: Task, ask: Ask, epoch: int | None, version: int) -> None:
    """Rows that are not ready go too, so that they take no room while they wait for fields in vain."""
    is_free = (
        "(lease IS NULL OR lease IN (SELECT id FROM leases WHERE task = ?1 AND rank = ?2 AND token IS NULL))"
    )
    seqs = ledger.column(
        "SELECT seq FROM todo INDEXED BY todo_by_version "
        f"WHERE task = ?1 AND version < ?4 AND ifnull(epoch = ?3, 1) AND {is_free} UNION ALL "
        f"SELECT seq FROM todo INDEXED BY todo_by_epoch WHERE task = ?1 AND epoch < ?3 AND {is_free}",
        *(task.id, ask.seat.rank if ask.seat else None, epoch, version),
    )
    if seqs:
        freeing.finish_runs(ledger, task.id, seqs, "stale")
