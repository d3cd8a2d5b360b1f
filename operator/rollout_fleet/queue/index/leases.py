"""A batch's hold on its rows. A lease that has run out is ended only when the task is next read."""

from rollout_fleet.queue.errors import LeaseLost
from rollout_fleet.queue.index import freeing, prompts, row_ranges
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex, unsynced
from rollout_fleet.queue.index.sqlite.schema import LIVE, LOST
from rollout_fleet.queue.messages import Key, Seat

_RECEIPT_SECONDS = 24 * 3600


def create(ledger: QueueIndex, task: int, seqs: list[int], rank: int | None = None, ranks: int = 0) -> int:
    """`seqs` are those of runs."""
    lease = ledger.run("INSERT INTO leases (task, rank, ranks) VALUES (?, ?, ?)", task, rank, ranks).lastrowid
    ledger.run(f"UPDATE todo SET lease = ? WHERE task = ? AND seq IN {EACH}", lease, task, seqs)
    return int(lease or 0)


def is_held(ledger: QueueIndex, token: str) -> bool:
    """False once it is acknowledged or its partition is cleared. Raises if it was lost."""
    if ledger.value("SELECT 1 FROM leases WHERE token = ?", token):
        return True
    if ledger.value("SELECT 1 FROM receipts WHERE token = ?", token):
        return False
    raise LeaseLost(
        "This batch's lease ran out, and its rows were put back for another reader. If this process can "
        "stand still for that long, raise lease_seconds."
    )


@unsynced
def renew(ledger: QueueIndex, tokens: list[str]) -> None:
    ledger.run(f"UPDATE leases SET deadline = ? + seconds WHERE token IN {EACH}", ledger.now(), tokens)


def renew_all(ledger: QueueIndex) -> None:
    """After a time in which no reader could reach the ledger."""
    ledger.run("UPDATE leases SET deadline = ? + seconds", ledger.now())


def acknowledge(ledger: QueueIndex, token: str) -> list[str]:
    """Returns garbage."""
    if is_held(ledger, token):
        ((lease, task),) = ledger.run("DELETE FROM leases WHERE token = ? RETURNING id, task", token)
        seqs = ledger.column("SELECT seq FROM todo WHERE lease = ?", lease)
        freeing.finish_runs(ledger, task, seqs, "done")
        ledger.run("DELETE FROM receipts WHERE time < ?", ledger.now() - _RECEIPT_SECONDS)
        ledger.run("INSERT INTO receipts VALUES (?, ?)", token, ledger.now())
    return freeing.garbage(ledger)


@unsynced
def release(ledger: QueueIndex, tokens: list[str]) -> None:
    """A rank's share stays that rank's, so that all ranks take the same number of batches."""
    ended = ledger.run(
        f"UPDATE leases SET token = NULL, is_parked = 0 WHERE token IN {EACH} RETURNING id, rank", tokens
    )
    if found := ended.fetchall():
        _dissolve(ledger, [lease for lease, rank in found if rank is None])


def tidy(ledger: QueueIndex, task: int, seat: Seat | None) -> None:
    """Ends the leases that have run out, and puts back shares that were dealt for another number of ranks."""
    unheld = "SELECT id FROM leases WHERE task = ? AND token IS NULL AND ranks != ?"
    late = "SELECT token FROM leases WHERE task = ? AND token IS NOT NULL AND deadline < ?"
    if tokens := ledger.column(late, task, ledger.now()):
        release(ledger, tokens)
    if shares := ledger.column(unheld, task, seat.ranks if seat else 0):
        _dissolve(ledger, shares)


def report_lost(ledger: QueueIndex, token: str, keys: list[Key]) -> list[Key]:
    """Removes these rows with their groups, which can never be whole, and releases the rest of the batch.

    Returns all that were removed. Rows that were freed or cleared while they were being read are not lost.
    """
    part = ledger.value("SELECT part FROM leases JOIN tasks ON tasks.id = task WHERE token = ?", token)
    if part is None:
        return []
    named = row_ranges.isolate(ledger, part, sorted(row_ranges.find_keys(ledger, part, keys).values()))
    named = [run for run in named if run.state == LIVE]
    mates = ledger.column(
        f"SELECT seq FROM runs INDEXED BY runs_by_group WHERE part = ? AND group_key IN {EACH} AND state = ?",
        *(part, [run.group_key for run in named], LIVE),
    )
    lost = row_ranges.load(ledger, part, [*mates, *(run.seq for run in named)])
    freeing.remove_runs(ledger, part, [run.seq for run in lost], LOST)
    prompts.give_back(ledger, part, [run.lead for run in lost])
    release(ledger, [token])
    return [key for run in lost for key in run.keys]


def _dissolve(ledger: QueueIndex, leases: list[int]) -> None:
    ledger.run(f"UPDATE todo SET lease = NULL WHERE lease IN {EACH}", leases)
    ledger.run(f"DELETE FROM leases WHERE id IN {EACH}", leases)
    ledger.note_change()
