"""The operations of a rollout stream that writes into a partition: joining it, polling it, and leaving."""

import math

import msgspec

from rollout_fleet.queue.index import backpressure, freeing, partitions, prompts, trainers
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex, unsynced
from rollout_fleet.queue.index.sqlite.schema import FREED
from rollout_fleet.queue.messages import LastRead, Stage, StageEvent, StreamUpdate, TrainerDemand, Writer


def join(
    index: QueueIndex, partition: str, writer: Writer, resumes: list[str], min_version: int | None
) -> dict[int, Stage]:
    """Adds the writer. Returns the stage of each prompt whose group it takes over from a stream it resumes.

    The groups that an earlier run's trainer left behind are removed, unless nothing would replace them
    and no limit makes them stale.
    """
    part = partitions.ensure(index, partition)
    has_outdated_groups = index.value(
        "SELECT 1 FROM writers WHERE part_name = ? AND epoch != ? AND is_read AND (? OR min_version NOTNULL)",
        partition,
        writer.epoch,
        bool(resumes),
    )
    if has_outdated_groups and trainers.find(index, part):
        _remove_untrained_groups(index, part)
    partitions.add_writer(index, partition, writer, resumes)
    _set_min_version(index, writer.name, min_version)
    inherited = index.execute(
        f"UPDATE prompts SET writer = ? WHERE part = ? AND {prompts.IN_QUEUE} AND stream IN {LIST} "
        "AND prompt % ? = ? RETURNING prompt, stage",
        writer.name,
        part,
        resumes,
        writer.ranks,
        writer.rank,
    ).fetchall()
    return {prompt: Stage(stage) for prompt, stage in inherited}


@unsynced
def note_publish(index: QueueIndex, partition: str, writer: str, min_version: int | None) -> None:
    """Records that the writer's run has published, so its trainer is among the tasks that have read."""
    part = partitions.ensure(index, partition)
    with prompts.following_trainer(index, part):
        index.execute("UPDATE tasks SET read_before_publish = 1 WHERE part = ? AND last_ask NOTNULL", part)
    prompts.confirm_presumed(index, part)
    _set_min_version(index, writer, min_version)


@unsynced
def poll(index: QueueIndex, partition: str, writer: Writer, last_event: int, group_size: int) -> StreamUpdate:
    """Returns the writer's events after the one numbered `last_event`, and what the trainer asks of it."""
    index.execute("DELETE FROM news WHERE writer = ? AND id <= ?", writer.name, last_event)
    unseen = index.execute("SELECT id, prompt, stage FROM news WHERE writer = ? ORDER BY id", writer.name)
    events = [StageEvent(number, prompt, Stage(stage)) for number, prompt, stage in unseen]
    found = index.execute("SELECT is_open, is_read FROM writers WHERE name = ?", writer.name).fetchone()
    is_open, is_read = found or (False, False)
    demand = _trainer_demand(index, partition, writer, group_size) if is_read else None
    return StreamUpdate(index.changes(), events, bool(is_open), demand)


def mark_done(index: QueueIndex, writer: str, last_event: int) -> bool:
    """Records that the writer has written everything. Returns False if a group has since gone back to it."""
    unseen_return = "SELECT 1 FROM news WHERE writer = ? AND id > ? AND stage = ?"
    if index.value(unseen_return, writer, last_event, Stage.RETURNED):
        return False
    partitions.set_writer_state(index, writer, is_done=True, failure=None)
    return True


def leave(index: QueueIndex, writer: str, failure: str | None) -> None:
    """Records that the writer was closed, so that no group goes back to it any more."""
    index.execute("UPDATE writers SET is_open = 0, has_left = 1 WHERE name = ?", writer)
    partitions.set_writer_state(index, writer, is_done=True, failure=failure)


@unsynced
def trained(index: QueueIndex, partition: str) -> dict[int, int | None]:
    """Returns each prompt that the trainer has had, with the last version that it had published by then."""
    part = partitions.ensure(index, partition)
    return dict(
        index.execute("SELECT prompt, version FROM prompts WHERE part = ? AND stage = ?", part, Stage.TRAINED)
    )


def rewind(index: QueueIndex, partition: str, untrained: list[int]) -> None:
    """Forgets that the trainer has had these prompts, and removes the groups that it has not had."""
    part = partitions.ensure(index, partition)
    _remove_untrained_groups(index, part)
    index.execute(f"DELETE FROM prompts WHERE part = ? AND prompt IN {LIST}", part, untrained)


def _set_min_version(index: QueueIndex, writer: str, min_version: int | None) -> None:
    """Keeps this writer's older groups from the trainer."""
    index.execute("UPDATE writers SET min_version = ? WHERE name = ?", min_version, writer)


def _remove_untrained_groups(index: QueueIndex, part: int) -> None:
    leads = prompts.in_queue(index, part)
    freeing.remove_ranges(index, part, prompts.live_ranges(index, part, leads), FREED)
    index.execute(f"DELETE FROM prompts WHERE part = ? AND {prompts.IN_QUEUE}", part)
    index.note_change()


def _trainer_demand(
    index: QueueIndex, partition: str, writer: Writer, group_size: int
) -> TrainerDemand | None:
    """Returns the writer's share of what the trainer asks for, or None if the trainer is not known."""
    part = partitions.ensure(index, partition)
    tasks = trainers.find(index, part)
    if not tasks:
        return None
    stored = index.value("SELECT last_ask FROM tasks WHERE id = ?", tasks[0])
    last_read = msgspec.json.decode(stored, type=LastRead)
    field_counts = index.column(f"SELECT json_array_length(fields) FROM tasks WHERE id IN {LIST}", tasks)
    if not last_read.version and field_counts.count(max(field_counts)) > 1:
        return None  # following the wrong one of two alike could keep the trainer waiting for ever

    ranks = _ranks_still_writing(index, partition, writer)

    def share(size: int, in_groups: bool) -> int:
        groups = size if in_groups else size / group_size
        return math.ceil(groups / ranks)

    wanted_batches = backpressure.batches_holding_up(index, part, tasks[0])
    return TrainerDemand(
        batch_size=share(last_read.size, last_read.in_groups),
        wanted=sum(share(batch.size, batch.in_groups) for batch in wanted_batches),
        max_staleness=last_read.max_staleness,
        min_version=_oldest_admitted(last_read, writer.epoch),
    )


def _ranks_still_writing(index: QueueIndex, partition: str, writer: Writer) -> int:
    others_done: int = index.value(
        "SELECT count(*) FROM (SELECT 1 FROM writers WHERE part_name = ? AND ranks = ? AND rank != ? "
        "GROUP BY rank HAVING min(is_done))",
        partition,
        writer.ranks,
        writer.rank,
    )
    return writer.ranks - others_done


def _oldest_admitted(read: LastRead, epoch: int) -> int | None:
    """Returns the oldest version of this epoch that the read's own staleness limit admits, if it has one."""
    if not read.version or read.max_staleness is None:
        return None
    readers_epoch, version = read.version
    return version - read.max_staleness if readers_epoch in (None, epoch) else None
