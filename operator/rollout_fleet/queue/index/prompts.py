"""Follows each group that a rollout stream wrote, until the trainer has had it or it goes back to the stream.

Each change of a group's stage leaves an event for its stream. From those the stream paces itself, keeps its
saved state true, and samples a prompt again whose group went stale or was lost.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from rollout_fleet.queue.index import trainers
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LIVE
from rollout_fleet.queue.messages import GroupSource, Stage

IN_QUEUE = f"stage < {Stage.TRAINED:d}"
"""The SQL condition for a group that the trainer has yet to finish."""
_IS_PRESUMED = f"stage = {Stage.PRESUMED:d}"
_IN_THIS_GROUP = "seq >= prompts.lead AND seq < prompts.lead + prompts.rows"


def add(index: QueueIndex, part: int, source: GroupSource, lead: int, rows: int) -> None:
    """Records a group that was just written, in the place of any earlier one for the same prompt."""
    index.execute(
        "REPLACE INTO prompts VALUES (?, ?, ?, ?, ?, ?, ?, NULL)",
        part,
        source.stream,
        source.prompt,
        source.writer,
        lead,
        rows,
        Stage.WAITING,
    )


@contextmanager
def following_trainer(index: QueueIndex, part: int) -> Iterator[None]:
    """Recomputes the groups' stages if the block shows that another task is the trainer."""
    before = trainers.find(index, part)
    yield
    after = trainers.find(index, part)
    if after and after != before:
        _recompute_stages(index, part, after)


def _recompute_stages(index: QueueIndex, part: int, tasks: list[int]) -> None:
    unfinished = f"FROM todo WHERE {_IN_THIS_GROUP}"
    stage = f"""CASE
        WHEN NOT EXISTS (SELECT 1 {unfinished} AND task IN {LIST}) THEN {Stage.PRESUMED:d}
        WHEN rows > (SELECT total(rows) {unfinished} AND task = ?) THEN {Stage.BEGUN:d}
        WHEN EXISTS (SELECT 1 {unfinished} AND task = ? AND +lease NOTNULL) THEN {Stage.TAKEN:d}
        ELSE {Stage.WAITING:d}
    END"""
    update = f"UPDATE prompts SET stage = {stage} WHERE part = ? AND ({IN_QUEUE} OR {_IS_PRESUMED})"
    _update_stages(index, update, tasks, tasks[0], tasks[0], part)


def confirm_presumed(index: QueueIndex, part: int) -> None:
    """Counts the groups that the trainer was presumed to have had as trained on, for good."""
    update = f"UPDATE prompts INDEXED BY prompts_presumed SET stage = ? WHERE part = ? AND {_IS_PRESUMED}"
    _update_stages(index, update, Stage.TRAINED, part)


def note_grant(index: QueueIndex, part: int, tokens: list[str], version: int | None) -> None:
    """Records that the trainer holds these leases, and that the last version it published is `version`."""
    leads = index.column(
        f"SELECT DISTINCT lead FROM leases CROSS JOIN todo ON lease = id WHERE token IN {LIST}", tokens
    )
    index.execute(f"UPDATE prompts SET version = ? WHERE part = ? AND lead IN {LIST}", version, part, leads)
    advance(index, part, leads, Stage.TAKEN)


def note_finish(
    index: QueueIndex, part: int, task: int, leads: list[int], outcome: Literal["done", "stale"]
) -> list[int]:
    """Records that a task has finished some rows of these groups.

    A group that the trainer is through with has been trained on if the trainer acknowledged any of it, and
    otherwise goes back to its stream. Returns the ranges of those that will be sampled again, to be removed.
    """
    trainer_tasks = trainers.find(index, part)
    if not trainer_tasks:
        return []
    if outcome == "done" and task == trainer_tasks[0]:
        advance(index, part, leads, Stage.BEGUN)

    # No other task can prove to be the trainer if this one gave a version, or if the rows have left.
    is_certain = (
        "version NOTNULL OR NOT EXISTS "
        f"(SELECT 1 FROM runs WHERE runs.part = prompts.part AND seq = prompts.lead AND state = {LIVE})"
    )
    finished = index.execute(
        f"SELECT lead, stage, {is_certain} FROM prompts WHERE part = ? AND lead IN {LIST} AND {IN_QUEUE} "
        f"AND NOT EXISTS (SELECT 1 FROM todo WHERE task IN {LIST} AND {_IN_THIS_GROUP})",
        part,
        leads,
        trainer_tasks,
    ).fetchall()
    trained = [lead for lead, stage, certain in finished if stage == Stage.BEGUN and certain]
    presumed = [lead for lead, stage, certain in finished if stage == Stage.BEGUN and not certain]
    skipped = [lead for lead, stage, _ in finished if stage != Stage.BEGUN]
    advance(index, part, trained, Stage.TRAINED)
    advance(index, part, presumed, Stage.PRESUMED)
    return live_ranges(index, part, return_to_streams(index, part, skipped))


def return_to_streams(index: QueueIndex, part: int, leads: list[int]) -> list[int]:
    """Gives these groups' prompts back to their streams. Returns the groups that will be sampled again.

    Only an open stream does that, and the partition is not finished until it has.
    """
    with_open_writer = index.execute(
        "SELECT lead, writer FROM prompts CROSS JOIN writers ON name = writer "
        f"WHERE part = ? AND lead IN {LIST} AND {IN_QUEUE} AND is_open",
        part,
        leads,
    ).fetchall()
    writers = [writer for _, writer in with_open_writer]
    index.execute(f"UPDATE writers SET is_done = 0 WHERE name IN {LIST}", writers)
    advance(index, part, leads, Stage.RETURNED)
    return [lead for lead, _ in with_open_writer]


def advance(index: QueueIndex, part: int, leads: list[int], stage: Stage) -> None:
    """Moves to `stage` those of the groups that are still in the queue at an earlier one."""
    if leads:
        update = f"UPDATE prompts SET stage = ? WHERE part = ? AND lead IN {LIST} AND stage < ?"
        _update_stages(index, update, stage, part, leads, min(stage, Stage.TRAINED))


def _update_stages(index: QueueIndex, update: str, *arguments: object) -> None:
    """Runs a statement that sets the stages of groups, and leaves an event for each group's stream."""
    moved = index.execute(f"{update} RETURNING writer, prompt, stage", *arguments).fetchall()
    if moved:
        index.execute_many("INSERT INTO news (writer, prompt, stage) VALUES (?, ?, ?)", moved)
        index.note_change()


def in_queue(index: QueueIndex, part: int) -> list[int]:
    """Returns the lead of each group that the trainer has yet to finish."""
    return index.column(f"SELECT lead FROM prompts WHERE part = ? AND {IN_QUEUE}", part)


def live_ranges(index: QueueIndex, part: int, leads: list[int]) -> list[int]:
    """Returns the ranges of these groups that have not left the queue."""
    return index.column(
        f"SELECT seq FROM prompts CROSS JOIN runs ON runs.part = prompts.part AND {_IN_THIS_GROUP} "
        f"WHERE prompts.part = ? AND prompts.lead IN {LIST} AND state = {LIVE}",
        part,
        leads,
    )


def written_by(index: QueueIndex, part: int, writer: str, seqs: list[int]) -> list[int]:
    """Returns those of the ranges that belong to groups which this writer would sample again."""
    return index.column(
        "SELECT seq FROM runs CROSS JOIN prompts USING (part, lead) "
        f"WHERE part = ? AND seq IN {LIST} AND writer = ? AND {IN_QUEUE}",
        part,
        seqs,
        writer,
    )
