"""Leases, which keep a batch's rows from a task's other readers.

A lease that has run out is ended only when its task next reads, so no timer is needed, and a slow holder
loses nothing unless another reader wants the rows.
"""

from rollout_fleet.queue.errors import LeaseLost
from rollout_fleet.queue.index import freeing, prompts, row_ranges
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex, unsynced
from rollout_fleet.queue.index.sqlite.schema import LIVE, LOST
from rollout_fleet.queue.messages import BalancedRank, Key
from rollout_fleet.runtime import clock

_REMEMBER_ACK_SECONDS = 24 * 3600


def create(index: QueueIndex, task: int, seqs: list[int], rank: int | None = None, ranks: int = 0) -> int:
    """Returns the id of a new lease on these ranges. With a rank, it is that rank's share of a batch."""
    cursor = index.execute("INSERT INTO leases (task, rank, ranks) VALUES (?, ?, ?)", task, rank, ranks)
    lease = int(cursor.lastrowid or 0)
    index.execute(f"UPDATE todo SET lease = ? WHERE task = ? AND seq IN {LIST}", lease, task, seqs)
    return lease


def find(index: QueueIndex, token: str) -> int | None:
    """Returns the id of the lease that is held under this token, if there is one."""
    lease: int | None = index.value("SELECT id FROM leases WHERE token = ?", token)
    return lease


def is_held(index: QueueIndex, token: str) -> bool:
    """Returns False if the lease was acknowledged or its partition cleared, and raises if it ran out."""
    if find(index, token):
        return True
    if index.value("SELECT 1 FROM receipts WHERE token = ?", token):
        return False
    raise LeaseLost(
        "This batch's lease ran out, and its rows were put back for another reader. If this process can "
        "stand still for that long, raise lease_seconds."
    )


@unsynced
def renew(index: QueueIndex, tokens: list[str]) -> None:
    index.execute(f"UPDATE leases SET deadline = ? + seconds WHERE token IN {LIST}", clock.time(), tokens)


def renew_all(index: QueueIndex) -> None:
    """Renews every lease, after an outage in which no holder could."""
    index.execute("UPDATE leases SET deadline = ? + seconds", clock.time())


def acknowledge(index: QueueIndex, token: str) -> list[str]:
    """Marks the lease's rows as done for its task, and returns garbage."""
    if is_held(index, token):
        ((lease, task),) = index.execute("DELETE FROM leases WHERE token = ? RETURNING id, task", token)
        seqs = index.column("SELECT seq FROM todo WHERE lease = ?", lease)
        freeing.finish_ranges(index, task, seqs, "done")
        now = clock.time()
        index.execute("DELETE FROM receipts WHERE time < ?", now - _REMEMBER_ACK_SECONDS)
        index.execute("INSERT INTO receipts VALUES (?, ?)", token, now)
    return freeing.collect_garbage(index)


@unsynced
def release(index: QueueIndex, tokens: list[str]) -> None:
    """Puts the leases' rows back. A rank's share stays that rank's, so all ranks take as many batches."""
    released = index.execute(
        f"UPDATE leases SET token = NULL, is_parked = 0 WHERE token IN {LIST} RETURNING id, rank", tokens
    ).fetchall()
    if released:
        _delete(index, [lease for lease, rank in released if rank is None])


def expire(index: QueueIndex, task: int, balanced: BalancedRank | None) -> None:
    """Ends the task's leases that have run out, and undoes shares dealt for another number of ranks."""
    overdue = index.column(
        "SELECT token FROM leases WHERE task = ? AND token IS NOT NULL AND deadline < ?", task, clock.time()
    )
    if overdue:
        release(index, overdue)
    ranks = balanced.ranks if balanced else 0
    orphaned = index.column(
        "SELECT id FROM leases WHERE task = ? AND token IS NULL AND ranks != ?", task, ranks
    )
    if orphaned:
        _delete(index, orphaned)


def report_lost(index: QueueIndex, token: str, keys: list[Key]) -> list[Key]:
    """Removes these rows with their groups, which can never be whole, and releases the rest of the batch.

    Returns all that were removed. Rows that were freed or cleared while they were being read are not lost.
    """
    part = index.value("SELECT part FROM leases JOIN tasks ON tasks.id = task WHERE token = ?", token)
    if part is None:
        return []
    seqs = sorted(row_ranges.find_keys(index, part, keys).values())
    damaged = [each for each in row_ranges.isolate(index, part, seqs) if each.state == LIVE]
    in_same_groups = index.column(
        f"SELECT seq FROM runs INDEXED BY runs_by_group WHERE part = ? AND group_key IN {LIST} AND state = ?",
        part,
        [each.group_key for each in damaged],
        LIVE,
    )
    lost = row_ranges.load(index, part, [*in_same_groups, *(each.seq for each in damaged)])
    freeing.remove_ranges(index, part, [each.seq for each in lost], LOST)
    prompts.return_to_streams(index, part, [each.lead for each in lost])
    release(index, [token])
    return [key for each in lost for key in each.keys]


def _delete(index: QueueIndex, leases: list[int]) -> None:
    index.execute(f"UPDATE todo SET lease = NULL WHERE lease IN {LIST}", leases)
    index.execute(f"DELETE FROM leases WHERE id IN {LIST}", leases)
    index.note_change()
