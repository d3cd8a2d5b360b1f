"""Whether a partition takes new rows. Its limits give way when no row could leave it without more."""

from typing import NamedTuple

from rollout_fleet.queue.index import partitions
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex


class VersionConstraint(NamedTuple):
    """The batch that a task's readers wait for."""

    task: int
    wanted: int
    in_groups: bool


def admits(ledger: QueueIndex, part: int, new: int) -> bool:
    """`new` leaves out rows of groups that have begun, since those groups cannot leave without them."""
    ((max_rows, max_bytes, rows, size),) = ledger.run(
        "SELECT max_rows, max_bytes, rows, bytes FROM queue, partitions WHERE id = ?", part
    )
    if new > max_rows:
        raise ValueError(f"This write has {new} new rows, and the queue's max_rows is {max_rows}.")
    fits = rows + new <= max_rows and (max_bytes is None or size < max_bytes)
    return not new or fits or _is_stuck(ledger, part, _last_tasks(ledger, part))


def note_wait(ledger: QueueIndex, task: int, wanted: int, in_groups: bool, holding: list[str]) -> None:
    """A reader found no batch. Others are woken only if that is news."""
    asked = ledger.run(
        "UPDATE tasks SET wanted = max(wanted, ?2), in_groups = max(in_groups, ?3) "
        "WHERE id = ?1 AND (wanted < ?2 OR in_groups < ?3)",
        *(task, wanted, in_groups),
    ).rowcount
    parked = ledger.run(f"UPDATE leases SET is_parked = 1 WHERE token IN {EACH} AND NOT is_parked", holding)
    if asked or parked.rowcount:
        ledger.note_change()


def end_wait(ledger: QueueIndex, task: int, tokens: list[str]) -> None:
    ledger.run("UPDATE tasks SET wanted = 0, in_groups = 0 WHERE id = ? AND wanted", task)
    ledger.run(f"UPDATE leases SET is_parked = 0 WHERE token IN {EACH} AND is_parked", tokens)


def unmet_demands(ledger: QueueIndex, part: int, task: int) -> list[VersionConstraint]:
    """Returns the batch that the task waits for, and those of other tasks if they keep its rows from it."""
    waiting = _demands(ledger, part)
    own = [each for each in waiting if each.task == task]
    is_held_up = own and _is_met(ledger, own[0], "1") and _is_stuck(ledger, part, [task])
    return waiting if is_held_up else own


def _demands(ledger: QueueIndex, part: int) -> list[VersionConstraint]:
    waiting = ledger.run("SELECT id, wanted, in_groups FROM tasks WHERE part = ? AND wanted", part)
    return list(map(VersionConstraint._make, waiting))


def _is_stuck(ledger: QueueIndex, part: int, last: list[int]) -> bool:
    """Whether each of the `last` tasks waits for a batch that needs new rows."""
    short = {each.task: each for each in _demands(ledger, part) if not _is_met(ledger, each, "missing = 0")}
    if not last or not short.keys() >= set(last):
        return False
    if ledger.value(f"SELECT 1 FROM leases WHERE task IN {EACH} AND NOT is_parked", last):
        return False
    # A row will get its fields, unless it lies with an earlier task that is itself short of a batch.
    will_be_ready = (
        "(missing = 0 OR NOT EXISTS (SELECT 1 FROM todo AS other "
        f"WHERE other.task IN {EACH} AND other.seq = todo.seq AND other.missing = 0 AND other.lease IS NULL))"
    )
    return not all(_is_met(ledger, short[task], will_be_ready, list(short)) for task in last)


def _last_tasks(ledger: QueueIndex, part: int) -> list[int]:
    """Those of `free_after` that have rows left. Without it, a clear is taken to follow the first batch."""
    busy = "SELECT id FROM tasks WHERE part = ? AND EXISTS (SELECT 1 FROM todo WHERE task = id)"
    if names := partitions.free_after(ledger):
        return ledger.column(f"{busy} AND name IN {EACH}", part, names)
    return ledger.column(
        f"{busy} AND NOT done AND NOT EXISTS (SELECT 1 FROM leases WHERE task = tasks.id)", part
    )


def _is_met(ledger: QueueIndex, demand: VersionConstraint, condition: str, *arguments: object) -> bool:
    """Whether the task's free rows for which the condition holds make up the batch."""
    rows = f"FROM todo WHERE task = ? AND lease IS NULL AND {condition}"
    units = (
        f"SELECT iif(group_size = 1, sum(rows), 1) AS n {rows} GROUP BY lead HAVING sum(rows) >= group_size"
        if demand.in_groups
        else f"SELECT rows AS n {rows}"
    )
    found = ledger.value(f"SELECT total(n) FROM ({units} LIMIT ?)", demand.task, *arguments, demand.wanted)
    return bool(found >= demand.wanted)
