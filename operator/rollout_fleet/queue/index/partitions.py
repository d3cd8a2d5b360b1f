"""A queue's settings, and the life of a partition: made on first use, finished by its writers, cleared."""

import json
from collections import Counter
from typing import NamedTuple

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import prompts
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex, unsynced
from rollout_fleet.queue.messages import QueueStats, Settings, Stage, TaskStats, Writer


class Ending(NamedTuple):
    is_finished: bool
    failure: str | None


def configure(ledger: QueueIndex, settings: Settings) -> None:
    """The limits may change at any time, and `free_after` while the queue is empty."""
    payloads = ledger.value("SELECT payloads FROM queue")
    if payloads not in (None, settings.payloads):
        advice = "Leave out payloads" if payloads == "folder" else "Give payloads=TransferQueueStore()"
        raise ValueError(f"The queue in {ledger.path.parent} keeps its values in a {payloads}. {advice}.")
    if settings.free_after not in (None, kept := free_after(ledger)):
        if ledger.value("SELECT 1 FROM partitions WHERE written LIMIT 1"):
            raise ValueError(
                f"The queue in {ledger.path.parent} has free_after={kept}. Clear it to change that."
            )
        ledger.run("UPDATE queue SET free_after = ?", settings.free_after)
        for name in settings.free_after or ():
            ledger.run("INSERT OR IGNORE INTO tasks (part, name) SELECT id, ? FROM partitions", name)
    ledger.run(
        "UPDATE queue SET payloads = ?, max_rows = ifnull(?, max_rows), max_bytes = ifnull(?, max_bytes)",
        settings.payloads,
        settings.max_rows,
        settings.max_bytes,
    )
    ledger.note_change()


def free_after(ledger: QueueIndex) -> list[str]:
    return list(json.loads(ledger.value("SELECT free_after FROM queue") or "[]"))


def find(ledger: QueueIndex, name: str) -> int:
    """The tasks that free rows are there from the start, so that no row leaves before they have had it."""
    if (part := ledger.value("SELECT id FROM partitions WHERE name = ?", name)) is None:
        part = ledger.run("INSERT INTO partitions (name) VALUES (?)", name).lastrowid
        ledger.run_many(
            "INSERT INTO tasks (part, name) VALUES (?, ?)", [(part, task) for task in free_after(ledger)]
        )
    return int(part or 0)


@unsynced
def names(ledger: QueueIndex) -> list[str]:
    return ledger.column("SELECT name FROM partitions WHERE written ORDER BY name")


def add_writer(ledger: QueueIndex, partition: str, writer: Writer, resumes: list[str]) -> None:
    """It ends the records of other runs, and replaces those of the streams that it resumes or that failed."""
    may_reopen = ledger.value("SELECT 1 FROM writers WHERE part_name = ? AND is_open", partition)
    if ending(ledger, partition).is_finished and (resumes or not may_reopen):
        ledger.run("DELETE FROM writers WHERE part_name = ?", partition)
    ledger.run(
        "DELETE FROM writers WHERE part_name = ? AND (epoch IS NOT ? OR ((rank = ? OR ranks != ?) "
        f"AND (stream IN {EACH} OR (is_done AND failure IS NOT NULL))))",
        *(partition, writer.epoch, writer.rank, writer.ranks, resumes),
    )
    ledger.run("REPLACE INTO writers VALUES (?, ?, ?, ?, ?, ?, 0, NULL, 1, 0, NULL, 0)", partition, *writer)


def check_epoch(ledger: QueueIndex, partition: str, epoch: int) -> None:
    if other := ledger.column(
        "SELECT epoch FROM writers WHERE part_name = ? AND epoch != ?", partition, epoch
    ):
        raise QueueError(
            f"This stream's run has epoch {epoch}, but one with epoch {other[0]} has taken over partition "
            f"{partition!r}. Give each run that is still going a partition of its own."
        )


def note_writer(ledger: QueueIndex, name: str, is_done: bool, failure: str | None) -> None:
    ledger.run("UPDATE writers SET is_done = ?, failure = ? WHERE name = ?", is_done, failure, name)
    ledger.note_change()


def finish(ledger: QueueIndex, partition: str) -> None:
    ledger.run("DELETE FROM writers WHERE part_name = ?", partition)
    ledger.run("INSERT INTO writers (part_name, rank, ranks, is_done) VALUES (?, 0, 1, 1)", partition)
    ledger.note_change()


def ending(ledger: QueueIndex, partition: str) -> Ending:
    """Finished when all writers have ended well, and every rank has run as many streams as the others."""
    writers = ledger.run(
        "SELECT ranks, count(*), min(is_done), max(failure) FROM writers WHERE part_name = ? "
        "GROUP BY ranks, rank",
        partition,
    ).fetchall()
    failure = next((failure for *_, failure in writers if failure), None)
    alike = Counter((ranks, streams) for ranks, streams, is_done, _ in writers if is_done)
    are_done = alike.total() == len(writers) and all(count == ranks for (ranks, _), count in alike.items())
    return Ending(bool(writers) and are_done and not failure, failure)


def clear(ledger: QueueIndex, partition: str) -> None:
    """Batches that are out can still be acknowledged, and what they write back is dropped."""
    part = find(ledger, partition)
    tasks = "(SELECT id FROM tasks WHERE part = ?)"
    ledger.run(
        f"INSERT INTO receipts SELECT token, ? FROM leases WHERE task IN {tasks} AND token IS NOT NULL",
        ledger.now(),
        part,
    )
    for table in ("leases", "todo"):
        ledger.run(f"DELETE FROM {table} WHERE task IN {tasks}", part)
    # Clearing is the user's word that these groups are not needed, so their prompts are not sampled again.
    prompts.advance(ledger, part, prompts.in_queue(ledger, part), Stage.TRAINED)
    prompts.confirm(ledger, part)
    for table in ("tasks", "pieces", "runs", "keys", "prompts"):
        ledger.run(f"DELETE FROM {table} WHERE part = ?", part)
    if ending(ledger, partition).is_finished:
        ledger.run("DELETE FROM writers WHERE part_name = ?", partition)
    ledger.run("DELETE FROM writers WHERE part_name = ? AND is_done AND failure IS NOT NULL", partition)
    ledger.run("UPDATE writers SET failure = NULL WHERE part_name = ?", partition)
    ledger.run("UPDATE chunks SET cells = 0, due = 0, part = NULL WHERE part = ?", part)
    ledger.run("DELETE FROM partitions WHERE id = ?", part)
    ledger.note_change()


def clear_all(ledger: QueueIndex) -> None:
    for name in ledger.column("SELECT name FROM partitions"):
        clear(ledger, name)
    ledger.run("UPDATE chunks SET due = 0")


def mark_deleted(ledger: QueueIndex) -> None:
    """For other processes, which go on seeing the ledger after its file is gone."""
    ledger.run("UPDATE queue SET is_deleted = 1")
    ledger.note_change()


@unsynced
def stats(ledger: QueueIndex, partition: str) -> QueueStats:
    found = ledger.run("SELECT id, rows, bytes, lost FROM partitions WHERE name = ?", partition).fetchone()
    if not found:
        return QueueStats()
    part, rows, size, lost = found
    tasks = {}
    for task, name, done, stale in ledger.run(
        "SELECT id, name, done, stale FROM tasks WHERE part = ?", part
    ).fetchall():
        ((unfinished, leased),) = ledger.run(
            "SELECT ifnull(sum(rows), 0), ifnull(sum(rows * (token IS NOT NULL)), 0) "
            "FROM todo LEFT JOIN leases ON id = lease WHERE todo.task = ?",
            task,
        )
        tasks[name] = TaskStats(unfinished - leased, leased, done, stale)
    return QueueStats(rows, size, lost, tasks)
