"""Decides whether a reader that found no batch should wait for one, or has reached the partition's end."""

from rollout_fleet.queue.index import partitions
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.index.tasks import Task
from rollout_fleet.queue.messages import NotYet, ReadRequest


def not_yet(index: QueueIndex, task: Task, request: ReadRequest) -> NotYet:
    """Returns the answer for a reader that has no batch."""
    can_grow = may_grow(index, task, request)
    is_over = not (
        can_grow or _may_inherit_rows(index, task, request) or _may_be_sampled_again(index, task, request)
    )
    if is_over and not task.is_trainer:
        # A worker that has ended would give no fields to a group that came later, so none may come.
        index.execute(
            "UPDATE writers SET is_open = 0 WHERE part_name = ? AND is_open "
            "AND (SELECT has_workers FROM partitions WHERE id = ?)",
            request.partition,
            task.part,
        )
    failure = partitions.status(index, request.partition).failure
    return NotYet(index.changes(), is_over=is_over, failure=failure, may_grow=can_grow)


def may_grow(index: QueueIndex, task: Task, request: ReadRequest) -> bool:
    """Returns whether more rows may become ready.

    In a finished partition that takes a row which still lacks a field. For a reader of whole groups, the
    row's group must also have all its rows, since it will get no more.
    """
    if not partitions.status(index, request.partition).is_finished:
        return True
    rows_in_group = (
        "SELECT sum(rows) FROM runs INDEXED BY runs_by_group WHERE part = ?2 AND group_key = own.group_key"
    )
    incomplete_row = (
        "SELECT 1 FROM todo CROSS JOIN runs AS own ON own.part = ?2 AND own.seq = todo.seq "
        "WHERE task = ?1 AND missing AND lease IS NULL "
        f"AND (NOT ?3 OR own.group_size IN (1, ({rows_in_group}))) LIMIT 1"
    )
    return bool(index.value(incomplete_row, task.id, task.part, request.in_groups))


def _may_inherit_rows(index: QueueIndex, task: Task, request: ReadRequest) -> bool:
    """Returns whether there is a lease whose rows would come to this reader if their holder died.

    The reader's own leases do not count. If it holds any, parked ones do not count either, since their
    holders may be waiting for this reader just as it would wait for them.
    """
    rank, ranks = (request.balanced.rank, request.balanced.ranks) if request.balanced else (None, 0)
    would_come_here = "ifnull(rank = ?2 OR ranks != ?3, 1)"
    is_excepted = "token IN (SELECT value FROM json_each(?4)) OR (is_parked AND ?5)"
    lease = (
        f"SELECT 1 FROM leases WHERE task = ?1 AND {would_come_here} "
        f"AND (token IS NULL OR NOT ({is_excepted})) LIMIT 1"
    )
    return bool(index.value(lease, task.id, rank, ranks, request.holding, bool(request.holding)))


def _may_be_sampled_again(index: QueueIndex, task: Task, request: ReadRequest) -> bool:
    """Returns whether the trainer may yet find a group stale, whose replacement this task must then read."""
    if task.is_trainer:
        return False
    trainer_with_limit_and_rows = (
        f"SELECT 1 FROM writers, tasks WHERE part_name = ? AND is_open AND is_read AND id IN {LIST} "
        "AND ifnull(min_version, json_extract(last_ask, '$.max_staleness')) NOTNULL "
        "AND EXISTS (SELECT 1 FROM todo WHERE task = id)"
    )
    return bool(index.value(trainer_with_limit_and_rows, request.partition, list(task.trainers)))
