"""How rows leave the queue, and how the chunks that nothing uses any more are found."""

from typing import Literal

from rollout_fleet.queue.index import partitions, prompts, row_ranges
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import FREED, LOST
from rollout_fleet.queue.storage.stores import CALL_CHUNKS

RESERVED_SECONDS = 3600
"""The chunks of a write that has not been heard of for so long are deleted."""


def finish_runs(ledger: QueueIndex, task: int, seqs: list[int], outcome: Literal["done", "stale"]) -> None:
    """The task is through with these. Those that no task of `free_after` still needs are freed."""
    finished = ledger.run(
        f"DELETE FROM todo WHERE task = ? AND seq IN {EACH} RETURNING rows, lead", task, seqs
    ).fetchall()
    ledger.run(
        f"UPDATE tasks SET {outcome} = {outcome} + ? WHERE id = ?", sum(rows for rows, _ in finished), task
    )
    ((part, name),) = ledger.run("SELECT part, name FROM tasks WHERE id = ?", task)
    if name in (last := partitions.free_after(ledger)):
        needed = ledger.column(
            f"SELECT seq FROM todo WHERE task IN (SELECT id FROM tasks WHERE part = ? AND name IN {EACH}) "
            f"AND seq IN {EACH}",
            part,
            last,
            seqs,
        )
        remove_runs(ledger, part, sorted(set(seqs) - set(needed)), FREED)
    if returned := prompts.note_finish(ledger, part, task, [lead for _, lead in finished], outcome):
        remove_runs(ledger, part, returned, FREED)
    ledger.note_change()


def remove_runs(ledger: QueueIndex, part: int, seqs: list[int], state: int) -> None:
    """They must all be live."""
    these = f"part = ? AND seq IN {EACH}"
    used = ledger.run(
        f"SELECT sum(rows), chunk, sum(size) FROM pieces WHERE {these} GROUP BY chunk", part, seqs
    ).fetchall()
    ledger.run_many("UPDATE chunks SET cells = cells - ? WHERE id = ?", [each[:2] for each in used])
    ledger.run(f"DELETE FROM pieces WHERE {these}", part, seqs)
    emptied = f"UPDATE runs SET state = ?, keys = ? WHERE {these} RETURNING rows"
    rows = sum(ledger.column(emptied, state, row_ranges.pack_keys([]), part, seqs))
    ledger.run(
        f"DELETE FROM todo WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq IN {EACH}", part, seqs
    )
    ledger.run(
        "UPDATE partitions SET rows = rows - ?, bytes = bytes - ?, lost = lost + ? WHERE id = ?",
        rows,
        sum(size for _, _, size in used),
        rows if state == LOST else 0,
        part,
    )


def clear(ledger: QueueIndex, partition: str) -> list[str]:
    """Clears the partition, and returns garbage."""
    partitions.clear(ledger, partition)
    return garbage(ledger)


def reserve(ledger: QueueIndex, chunks: list[str]) -> None:
    due = ledger.now() + RESERVED_SECONDS
    ledger.run_many(
        "INSERT INTO chunks (name, cells, due) VALUES (?, 0, ?) "
        "ON CONFLICT DO UPDATE SET due = excluded.due WHERE due > 0",
        [(name, due) for name in chunks],
    )


def abandon(ledger: QueueIndex, chunks: list[str]) -> list[str]:
    """Ends their reservation, and returns garbage."""
    ledger.run(f"UPDATE chunks SET due = 0 WHERE name IN {EACH}", chunks)
    return garbage(ledger)


def garbage(ledger: QueueIndex, deleted: list[str] | None = None) -> list[str]:
    """Forgets the chunks that the store has `deleted`, and names some more for it to delete."""
    if deleted:
        ledger.run(f"DELETE FROM chunks WHERE name IN {EACH}", deleted)
    return ledger.column(
        "UPDATE chunks SET due = 0 "
        "WHERE id IN (SELECT id FROM chunks WHERE cells = 0 AND due <= ? LIMIT ?) RETURNING name",
        ledger.now(),
        CALL_CHUNKS,
    )
