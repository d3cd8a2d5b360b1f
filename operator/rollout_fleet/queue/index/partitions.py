"""A queue's settings, and the life of a partition: made on first use, finished by its writers, cleared."""

import json
from collections import Counter
from typing import NamedTuple

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import prompts
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex, unsynced
from rollout_fleet.queue.messages import QueueStats, Settings, Stage, TaskStats, Writer
from rollout_fleet.runtime import clock


class PartitionStatus(NamedTuple):
    is_finished: bool
    """Whether no new rows will come."""
    failure: str | None
    """Why one of its streams has stopped."""


def configure(index: QueueIndex, settings: Settings) -> None:
    """Stores the settings. The limits may change at any time, and `free_after` while the queue is empty."""
    payloads = index.value("SELECT payloads FROM queue")
    if payloads not in (None, settings.payloads):
        advice = "Leave out payloads" if payloads == "folder" else "Give payloads=TransferQueueStore()"
        raise ValueError(f"The queue in {index.path.parent} keeps its values in a {payloads}. {advice}.")
    if settings.free_after is not None:
        _set_free_after(index, settings.free_after)
    index.execute(
        "UPDATE queue SET payloads = ?, max_rows = ifnull(?, max_rows), max_bytes = ifnull(?, max_bytes)",
        settings.payloads,
        settings.max_rows,
        settings.max_bytes,
    )
    index.note_change()


def _set_free_after(index: QueueIndex, tasks: list[str]) -> None:
    before = free_after(index)
    if tasks == before:
        return
    if index.value("SELECT 1 FROM partitions WHERE written LIMIT 1"):
        raise ValueError(
            f"The queue in {index.path.parent} has free_after={before}. Clear it to change that."
        )
    index.execute("UPDATE queue SET free_after = ?", tasks)
    for name in tasks:
        index.execute("INSERT OR IGNORE INTO tasks (part, name) SELECT id, ? FROM partitions", name)


def free_after(index: QueueIndex) -> list[str]:
    """Returns the tasks that must all have had a row before it leaves."""
    return list(json.loads(index.value("SELECT free_after FROM queue") or "[]"))


def ensure(index: QueueIndex, name: str) -> int:
    """Returns the partition's id, and makes the partition if it is new.

    The tasks of `free_after` exist from the start, so that no row leaves before they have had it.
    """
    part = index.value("SELECT id FROM partitions WHERE name = ?", name)
    if part is None:
        part = index.execute("INSERT INTO partitions (name) VALUES (?)", name).lastrowid
        index.execute_many(
            "INSERT INTO tasks (part, name) VALUES (?, ?)", [(part, task) for task in free_after(index)]
        )
    return int(part or 0)


@unsynced
def names(index: QueueIndex) -> list[str]:
    """Returns the partitions that have been written to."""
    return index.column("SELECT name FROM partitions WHERE written ORDER BY name")


def add_writer(index: QueueIndex, partition: str, writer: Writer, resumes: list[str]) -> None:
    """Registers one rank of a stream, which opens a finished partition again.

    It displaces the writers of other epochs, of the streams that it `resumes`, and of those that failed.
    """
    has_open_writer = index.value("SELECT 1 FROM writers WHERE part_name = ? AND is_open", partition)
    if status(index, partition).is_finished and (resumes or not has_open_writer):
        _delete_writers(index, partition)
    index.execute(
        "DELETE FROM writers WHERE part_name = ? AND (epoch IS NOT ? OR ((rank = ? OR ranks != ?) "
        f"AND (stream IN {LIST} OR (is_done AND failure IS NOT NULL))))",
        partition,
        writer.epoch,
        writer.rank,
        writer.ranks,
        resumes,
    )
    index.execute(
        "REPLACE INTO writers (part_name, name, stream, epoch, rank, ranks, is_done, is_open) "
        "VALUES (?, ?, ?, ?, ?, ?, 0, 1)",
        partition,
        *writer,
    )


def check_epoch(index: QueueIndex, partition: str, epoch: int) -> None:
    """Raises if a stream of another run has taken over the partition."""
    other = index.value("SELECT epoch FROM writers WHERE part_name = ? AND epoch != ?", partition, epoch)
    if other is not None:
        raise QueueError(
            f"This stream's run has epoch {epoch}, but one with epoch {other} has taken over partition "
            f"{partition!r}. Give each run that is still going a partition of its own."
        )


def set_writer_state(index: QueueIndex, name: str, is_done: bool, failure: str | None) -> None:
    index.execute("UPDATE writers SET is_done = ?, failure = ? WHERE name = ?", is_done, failure, name)
    index.note_change()


def finish(index: QueueIndex, partition: str) -> None:
    """Finishes the partition, by putting one nameless writer that is done in the place of all others."""
    _delete_writers(index, partition)
    index.execute("INSERT INTO writers (part_name, rank, ranks, is_done) VALUES (?, 0, 1, 1)", partition)
    index.note_change()


def status(index: QueueIndex, partition: str) -> PartitionStatus:
    """Returns whether the partition is finished, and any failure of its streams.

    It is finished when all its writers have ended well, and every rank has run as many streams as the others.
    The second condition covers a rank that has not yet joined.
    """
    by_rank = index.execute(
        "SELECT ranks, count(*), min(is_done), max(failure) FROM writers WHERE part_name = ? "
        "GROUP BY ranks, rank",
        partition,
    ).fetchall()
    failure = next((failure for *_, failure in by_rank if failure), None)
    if not by_rank or failure or not all(is_done for _, _, is_done, _ in by_rank):
        return PartitionStatus(is_finished=False, failure=failure)
    ranks_alike = Counter((world_size, streams) for world_size, streams, _, _ in by_rank)
    has_all_ranks = all(count == world_size for (world_size, _), count in ranks_alike.items())
    return PartitionStatus(is_finished=has_all_ranks, failure=None)


def clear(index: QueueIndex, partition: str) -> None:
    """Deletes the partition. Batches that are out can still be acknowledged, and their writes are dropped."""
    part = ensure(index, partition)
    its_tasks = "(SELECT id FROM tasks WHERE part = ?)"
    index.execute(
        f"INSERT INTO receipts SELECT token, ? FROM leases WHERE task IN {its_tasks} AND token IS NOT NULL",
        clock.time(),
        part,
    )
    for table in ("leases", "todo"):
        index.execute(f"DELETE FROM {table} WHERE task IN {its_tasks}", part)

    # A user who clears groups does not need them, so their prompts are not sampled again.
    prompts.advance(index, part, prompts.in_queue(index, part), Stage.TRAINED)
    prompts.confirm_presumed(index, part)
    for table in ("tasks", "pieces", "runs", "keys", "prompts"):
        index.execute(f"DELETE FROM {table} WHERE part = ?", part)

    # Streams that are still going stay, and write into the partition anew.
    if status(index, partition).is_finished:
        _delete_writers(index, partition)
    index.execute("DELETE FROM writers WHERE part_name = ? AND is_done AND failure IS NOT NULL", partition)
    index.execute("UPDATE writers SET failure = NULL WHERE part_name = ?", partition)

    index.execute("UPDATE chunks SET cells = 0, due = 0, part = NULL WHERE part = ?", part)
    index.execute("DELETE FROM partitions WHERE id = ?", part)
    index.note_change()


def clear_all(index: QueueIndex) -> None:
    """Clears every partition, and makes garbage of the reserved chunks too."""
    for name in index.column("SELECT name FROM partitions"):
        clear(index, name)
    index.execute("UPDATE chunks SET due = 0")


def mark_deleted(index: QueueIndex) -> None:
    """Tells other processes that the queue is gone, since they go on seeing a file that they have open."""
    index.execute("UPDATE queue SET is_deleted = 1")
    index.note_change()


@unsynced
def stats(index: QueueIndex, partition: str) -> QueueStats:
    found = index.execute("SELECT id, rows, bytes, lost FROM partitions WHERE name = ?", partition).fetchone()
    if not found:
        return QueueStats()
    part, rows, size, lost = found
    tasks = index.execute("SELECT id, name, done, stale FROM tasks WHERE part = ?", part).fetchall()
    by_task = {}
    for task, name, done, stale in tasks:
        ((unfinished, leased),) = index.execute(
            "SELECT ifnull(sum(rows), 0), ifnull(sum(rows * (token IS NOT NULL)), 0) "
            "FROM todo LEFT JOIN leases ON id = lease WHERE todo.task = ?",
            task,
        )
        by_task[name] = TaskStats(waiting=unfinished - leased, leased=leased, done=done, stale=stale)
    return QueueStats(rows=rows, bytes=size, lost=lost, tasks=by_task)


def _delete_writers(index: QueueIndex, partition: str) -> None:
    index.execute("DELETE FROM writers WHERE part_name = ?", partition)
