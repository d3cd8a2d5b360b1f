"""How rows leave the queue, and how the chunks that nothing uses any more are found."""

from typing import Literal

from rollout_fleet.queue.index import partitions, prompts, row_ranges
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import FREED, LOST
from rollout_fleet.queue.storage.stores import MAX_CALL_CHUNKS
from rollout_fleet.runtime import clock

RESERVED_SECONDS = 3600
"""The chunks of a write that has not been heard of for so long are garbage."""


def finish_ranges(index: QueueIndex, task: int, seqs: list[int], outcome: Literal["done", "stale"]) -> None:
    """Takes these ranges off the task's list, and frees those that no task of `free_after` still needs."""
    finished = index.execute(
        f"DELETE FROM todo WHERE task = ? AND seq IN {LIST} RETURNING rows, lead", task, seqs
    ).fetchall()
    count = sum(rows for rows, _ in finished)
    index.execute(f"UPDATE tasks SET {outcome} = {outcome} + ? WHERE id = ?", count, task)

    ((part, name),) = index.execute("SELECT part, name FROM tasks WHERE id = ?", task)
    last_tasks = partitions.free_after(index)
    if name in last_tasks:
        needed = index.column(
            f"SELECT seq FROM todo WHERE task IN (SELECT id FROM tasks WHERE part = ? AND name IN {LIST}) "
            f"AND seq IN {LIST}",
            part,
            last_tasks,
            seqs,
        )
        remove_ranges(index, part, sorted(set(seqs) - set(needed)), FREED)

    leads = [lead for _, lead in finished]
    if to_sample_again := prompts.note_finish(index, part, task, leads, outcome):
        remove_ranges(index, part, to_sample_again, FREED)
    index.note_change()


def remove_ranges(index: QueueIndex, part: int, seqs: list[int], state: int) -> None:
    """Makes these live ranges `FREED` or `LOST`, for every task, and lets go of their values."""
    these = f"part = ? AND seq IN {LIST}"
    usage = index.execute(
        f"SELECT chunk, sum(rows), sum(size) FROM pieces WHERE {these} GROUP BY chunk", part, seqs
    ).fetchall()
    index.execute_many(
        "UPDATE chunks SET cells = cells - ? WHERE id = ?", [(cells, chunk) for chunk, cells, _ in usage]
    )
    index.execute(f"DELETE FROM pieces WHERE {these}", part, seqs)
    index.execute(
        f"DELETE FROM todo WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq IN {LIST}", part, seqs
    )

    mark_removed = f"UPDATE runs SET state = ?, keys = ? WHERE {these} RETURNING rows"
    rows = sum(index.column(mark_removed, state, row_ranges.pack_keys([]), part, seqs))
    index.execute(
        "UPDATE partitions SET rows = rows - ?, bytes = bytes - ?, lost = lost + ? WHERE id = ?",
        rows,
        sum(size for _, _, size in usage),
        rows if state == LOST else 0,
        part,
    )


def clear(index: QueueIndex, partition: str) -> list[str]:
    """Clears the partition, and returns garbage."""
    partitions.clear(index, partition)
    return collect_garbage(index)


def reserve(index: QueueIndex, chunks: list[str]) -> None:
    """Lists chunks that a write may store, or extends their reservation unless they are garbage already."""
    due = clock.time() + RESERVED_SECONDS
    index.execute_many(
        "INSERT INTO chunks (name, cells, due) VALUES (?, 0, ?) "
        "ON CONFLICT DO UPDATE SET due = excluded.due WHERE due > 0",
        [(name, due) for name in chunks],
    )


def end_reservation(index: QueueIndex, chunks: list[str]) -> list[str]:
    """Lets these chunks go as soon as no row uses them, and returns garbage."""
    index.execute(f"UPDATE chunks SET due = 0 WHERE name IN {LIST}", chunks)
    return collect_garbage(index)


def collect_garbage(index: QueueIndex, deleted: list[str] | None = None) -> list[str]:
    """Forgets the chunks that the store has `deleted`, and returns some more for it to delete."""
    if deleted:
        index.execute(f"DELETE FROM chunks WHERE name IN {LIST}", deleted)
    return index.column(
        "UPDATE chunks SET due = 0 "
        "WHERE id IN (SELECT id FROM chunks WHERE cells = 0 AND due <= ? LIMIT ?) RETURNING name",
        clock.time(),
        MAX_CALL_CHUNKS,
    )
