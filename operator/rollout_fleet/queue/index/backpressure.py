"""Decides whether a partition takes new rows.

A full partition makes its writers wait. That would be a deadlock if its rows could leave only in a batch that
needs more rows, so the index records what each task waits for, and the limits give way in just that case.
"""

from typing import NamedTuple

from rollout_fleet.queue.index import partitions
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex

_HAS_ITS_FIELDS = "missing = 0"
_ANY_ROW = "1"


class WantedBatch(NamedTuple):
    """The batch that a task's readers wait for."""

    task: int
    size: int
    in_groups: bool


def admits(index: QueueIndex, part: int, new_rows: int) -> bool:
    """Returns whether the partition takes so many new rows now. Raises if it never could."""
    ((max_rows, max_bytes, rows, size),) = index.execute(
        "SELECT max_rows, max_bytes, rows, bytes FROM queue, partitions WHERE id = ?", part
    )
    if new_rows > max_rows:
        raise ValueError(f"This write has {new_rows} new rows, and the queue's max_rows is {max_rows}.")
    fits = rows + new_rows <= max_rows and (max_bytes is None or size < max_bytes)
    return not new_rows or fits or _are_starved(index, part, _tasks_that_free_rows(index, part))


def note_wait(index: QueueIndex, task: int, size: int, *, in_groups: bool, holding: list[str]) -> None:
    """Records that a reader waits for a batch, and parks the leases that it is `holding` meanwhile."""
    wants_more = index.execute(
        "UPDATE tasks SET wanted = max(wanted, ?2), in_groups = max(in_groups, ?3) "
        "WHERE id = ?1 AND (wanted < ?2 OR in_groups < ?3)",
        task,
        size,
        in_groups,
    ).rowcount
    newly_parked = index.execute(
        f"UPDATE leases SET is_parked = 1 WHERE token IN {LIST} AND NOT is_parked", holding
    ).rowcount
    if wants_more or newly_parked:  # or waiting readers would wake each other for ever
        index.note_change()


def end_wait(index: QueueIndex, task: int, tokens: list[str]) -> None:
    """Records that a reader, which holds these leases, has its batch."""
    index.execute("UPDATE tasks SET wanted = 0, in_groups = 0 WHERE id = ? AND wanted", task)
    index.execute(f"UPDATE leases SET is_parked = 0 WHERE token IN {LIST} AND is_parked", tokens)


def batches_holding_up(index: QueueIndex, part: int, task: int) -> list[WantedBatch]:
    """Returns the batch that the task waits for, and those of other tasks if they keep its rows from it."""
    wanted = _wanted_batches(index, part)
    own = [batch for batch in wanted if batch.task == task]
    waits_for_others = own and _can_fill(index, own[0], _ANY_ROW) and _are_starved(index, part, [task])
    return wanted if waits_for_others else own


def _wanted_batches(index: QueueIndex, part: int) -> list[WantedBatch]:
    waiting = index.execute("SELECT id, wanted, in_groups FROM tasks WHERE part = ? AND wanted", part)
    return [WantedBatch(*record) for record in waiting]


def _are_starved(index: QueueIndex, part: int, tasks: list[int]) -> bool:
    """Returns whether these tasks all wait for a batch, and one of those batches needs new rows."""
    unfilled = {
        batch.task: batch
        for batch in _wanted_batches(index, part)
        if not _can_fill(index, batch, _HAS_ITS_FIELDS)
    }
    if not tasks or not unfilled.keys() >= set(tasks):
        return False
    if index.value(f"SELECT 1 FROM leases WHERE task IN {LIST} AND NOT is_parked", tasks):
        return False  # that batch will end, and free its rows
    # A row will get its fields, unless it lies with an earlier task that is itself short of a batch.
    will_be_ready = (
        "(missing = 0 OR NOT EXISTS (SELECT 1 FROM todo AS other "
        f"WHERE other.task IN {LIST} AND other.seq = todo.seq AND other.missing = 0 AND other.lease IS NULL))"
    )
    return not all(_can_fill(index, unfilled[task], will_be_ready, list(unfilled)) for task in tasks)


def _tasks_that_free_rows(index: QueueIndex, part: int) -> list[int]:
    """Returns the tasks of `free_after` that have rows left.

    Without `free_after`, rows leave only by a clear. The user is then taken to clear after a task's first
    batch, so these are the tasks that have not had one.
    """
    with_rows = "SELECT id FROM tasks WHERE part = ? AND EXISTS (SELECT 1 FROM todo WHERE task = id)"
    if names := partitions.free_after(index):
        return index.column(f"{with_rows} AND name IN {LIST}", part, names)
    return index.column(
        f"{with_rows} AND NOT done AND NOT EXISTS (SELECT 1 FROM leases WHERE task = tasks.id)", part
    )


def _can_fill(index: QueueIndex, batch: WantedBatch, condition: str, *arguments: object) -> bool:
    """Returns whether the task's unleased rows that meet the SQL condition make up the batch."""
    rows = f"FROM todo WHERE task = ? AND lease IS NULL AND {condition}"
    units = (
        f"SELECT iif(group_size = 1, sum(rows), 1) AS n {rows} GROUP BY lead HAVING sum(rows) >= group_size"
        if batch.in_groups
        else f"SELECT rows AS n {rows}"
    )
    found = index.value(f"SELECT total(n) FROM ({units} LIMIT ?)", batch.task, *arguments, batch.size)
    return bool(found >= batch.size)
