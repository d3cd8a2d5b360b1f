"""The operations of a rollout stream that writes into a partition: joining it, following it, and leaving."""

import math

import msgspec

from rollout_fleet.queue.index import backpressure as backpressure
from rollout_fleet.queue.index import freeing, partitions, prompts, trainers
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex, unsynced
from rollout_fleet.queue.index.sqlite.schema import FREED
from rollout_fleet.queue.messages import LastAsk, Progress, Stage, TrainerDemand, Writer


def join(
    ledger: QueueIndex, partition: str, writer: Writer, resumes: list[str], min_version: int | None
) -> dict[int, Stage]:
    """Adds the writer. Returns the stage of each prompt whose group it takes over from a stream it resumes.

    The groups that an earlier run's trainer left behind are removed, unless nothing would replace them
    and no limit makes them stale.
    """
    part = partitions.find(ledger, partition)
    earlier = (
        "SELECT 1 FROM writers WHERE part_name = ? AND epoch != ? AND is_read AND (? OR min_version NOTNULL)"
    )
    if ledger.value(earlier, partition, writer.epoch, bool(resumes)) and trainers.find(ledger, part):
        _withdraw_all(ledger, part)
    partitions.add_writer(ledger, partition, writer, resumes)
    _hold_to(ledger, writer.name, min_version)
    inherited = ledger.run(
        f"UPDATE prompts SET writer = ? WHERE part = ? AND {prompts.IN_QUEUE} AND stream IN {EACH} "
        "AND prompt % ? = ? RETURNING prompt, stage",
        *(writer.name, part, resumes, writer.ranks, writer.rank),
    ).fetchall()
    return {prompt: Stage(stage) for prompt, stage in inherited}


@unsynced
def note_publish(ledger: QueueIndex, partition: str, writer: str, min_version: int | None) -> None:
    """The writer's run has published a version, so its trainer is among the tasks that have read by now."""
    part = partitions.find(ledger, partition)
    with prompts.following_trainer(ledger, part):
        ledger.run("UPDATE tasks SET read_before_publish = 1 WHERE part = ? AND last_ask NOTNULL", part)
    prompts.confirm(ledger, part)
    _hold_to(ledger, writer, min_version)


def _hold_to(ledger: QueueIndex, writer: str, min_version: int | None) -> None:
    """From now on the trainer gets none of this writer's groups that are older."""
    ledger.run("UPDATE writers SET min_version = ? WHERE name = ?", min_version, writer)


@unsynced
def follow(ledger: QueueIndex, partition: str, writer: Writer, heard: int, group_size: int) -> Progress:
    """Returns the writer's news after the one numbered `heard`, and what the trainer asks of it."""
    ledger.run("DELETE FROM news WHERE writer = ? AND id <= ?", writer.name, heard)
    news = ledger.run("SELECT id, prompt, stage FROM news WHERE writer = ? ORDER BY id", writer.name)
    listed = [(number, prompt, Stage(stage)) for number, prompt, stage in news]
    found = ledger.run("SELECT is_open, is_read FROM writers WHERE name = ?", writer.name).fetchone()
    is_open, is_read = found or (False, False)
    demand = _demand(ledger, partition, writer, group_size) if is_read else None
    return Progress(ledger.changes(), listed, bool(is_open), demand)


def rest(ledger: QueueIndex, writer: str, heard: int) -> bool:
    """Notes that the writer is done, unless a group has gone back to it that it has not heard of."""
    returned = "SELECT 1 FROM news WHERE writer = ? AND id > ? AND stage = ?"
    if ledger.value(returned, writer, heard, Stage.RETURNED):
        return False
    partitions.note_writer(ledger, writer, True, None)
    return True


def leave(ledger: QueueIndex, writer: str, failure: str | None) -> None:
    ledger.run("UPDATE writers SET is_open = 0, has_left = 1 WHERE name = ?", writer)
    partitions.note_writer(ledger, writer, True, failure)


@unsynced
def trained(ledger: QueueIndex, partition: str) -> dict[int, int | None]:
    """Returns each prompt that the trainer has had, with the last version that it had published by then."""
    part = partitions.find(ledger, partition)
    return dict(
        ledger.run("SELECT prompt, version FROM prompts WHERE part = ? AND stage = ?", part, Stage.TRAINED)
    )


def rewind(ledger: QueueIndex, partition: str, untrained: list[int]) -> None:
    """Forgets that the trainer has had these prompts, and removes the groups that it has not had."""
    part = partitions.find(ledger, partition)
    _withdraw_all(ledger, part)
    ledger.run(f"DELETE FROM prompts WHERE part = ? AND prompt IN {EACH}", part, untrained)


def _withdraw_all(ledger: QueueIndex, part: int) -> None:
    leads = prompts.in_queue(ledger, part)
    freeing.remove_runs(ledger, part, prompts.live_runs(ledger, part, leads), FREED)
    ledger.run(f"DELETE FROM prompts WHERE part = ? AND {prompts.IN_QUEUE}", part)
    ledger.note_change()


def _demand(ledger: QueueIndex, partition: str, writer: Writer, group_size: int) -> TrainerDemand | None:
    """The ranks of a stream that are still writing share the trainer's demand evenly."""
    part = partitions.find(ledger, partition)
    if not (tasks := trainers.find(ledger, part)):
        return None
    ranks_done: int = ledger.value(
        "SELECT count(*) FROM (SELECT 1 FROM writers WHERE part_name = ? AND ranks = ? AND rank != ? "
        "GROUP BY rank HAVING min(is_done))",
        *(partition, writer.ranks, writer.rank),
    )

    def share(size: int, in_groups: bool) -> int:
        return math.ceil(size / (1 if in_groups else group_size) / (writer.ranks - ranks_done))

    ask = msgspec.json.decode(ledger.value("SELECT last_ask FROM tasks WHERE id = ?", tasks[0]), type=LastAsk)
    field_counts = ledger.column(f"SELECT json_array_length(fields) FROM tasks WHERE id IN {EACH}", tasks)
    if not ask.version and field_counts.count(max(field_counts)) > 1:
        return None  # following the wrong one of two alike could keep the trainer waiting for ever
    wanted = sum(share(each.wanted, each.in_groups) for each in backpressure.unmet_demands(ledger, part, tasks[0]))
    min_version = None
    if ask.version and ask.max_staleness is not None and ask.version[0] in (None, writer.epoch):
        min_version = ask.version[1] - ask.max_staleness
    return TrainerDemand(share(ask.size, ask.in_groups), wanted, ask.max_staleness, min_version)
