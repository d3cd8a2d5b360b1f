"""Follows each group that a rollout stream wrote, until the trainer has had it or it goes back to the stream.

The stream hears of each step as news. From that it paces itself, keeps its saved state true, and samples a
prompt again whose group went stale or was lost.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from rollout_fleet.queue.index import trainers
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex
from rollout_fleet.queue.index.sqlite.schema import LIVE
from rollout_fleet.queue.messages import Source, Stage

IN_QUEUE = f"stage < {Stage.TRAINED:d}"
_IS_PRESUMED = f"stage = {Stage.PRESUMED:d}"
_OWN_ROWS = "seq >= prompts.lead AND seq < prompts.lead + prompts.rows"


def add(ledger: QueueIndex, part: int, source: Source, lead: int, rows: int) -> None:
    ledger.run(
        "REPLACE INTO prompts VALUES (?, ?, ?, ?, ?, ?, ?, NULL)",
        *(part, source.stream, source.prompt, source.writer, lead, rows, Stage.WAITING),
    )


@contextmanager
def following_trainer(ledger: QueueIndex, part: int) -> Iterator[None]:
    """If the block shows that another task is the trainer, the groups' stages become that task's."""
    before = trainers.find(ledger, part)
    yield
    if (tasks := trainers.find(ledger, part)) and tasks != before:
        _restage(ledger, part, tasks)


def _restage(ledger: QueueIndex, part: int, tasks: list[int]) -> None:
    todo = f"FROM todo WHERE {_OWN_ROWS} AND task"
    stage = f"""CASE
        WHEN NOT EXISTS (SELECT 1 {todo} IN {EACH}) THEN {Stage.PRESUMED:d}
        WHEN rows > (SELECT total(rows) {todo} = ?) THEN {Stage.BEGUN:d}
        WHEN EXISTS (SELECT 1 {todo} = ? AND +lease NOTNULL) THEN {Stage.TAKEN:d}
        ELSE {Stage.WAITING:d}
    END"""
    _tell_streams(
        ledger,
        f"UPDATE prompts SET stage = {stage} WHERE part = ? AND ({IN_QUEUE} OR {_IS_PRESUMED})",
        *(tasks, tasks[0], tasks[0], part),
    )


def confirm(ledger: QueueIndex, part: int) -> None:
    """The groups that the trainer was presumed to have had now count as trained on, for good."""
    _tell_streams(
        ledger,
        f"UPDATE prompts INDEXED BY prompts_presumed SET stage = ? WHERE part = ? AND {_IS_PRESUMED}",
        *(Stage.TRAINED, part),
    )


def note_grant(ledger: QueueIndex, part: int, tokens: list[str], version: int | None) -> None:
    """The trainer holds these batches, and has published `version`."""
    leads = ledger.column(
        f"SELECT DISTINCT lead FROM leases CROSS JOIN todo ON lease = id WHERE token IN {EACH}", tokens
    )
    ledger.run(f"UPDATE prompts SET version = ? WHERE part = ? AND lead IN {EACH}", version, part, leads)
    advance(ledger, part, leads, Stage.TAKEN)


def note_finish(
    ledger: QueueIndex, part: int, task: int, leads: list[int], outcome: Literal["done", "stale"]
) -> list[int]:
    """A task is through with some rows of these groups. Returns the runs that must leave the queue."""
    if not (tasks := trainers.find(ledger, part)):
        return []
    if outcome == "done" and task == tasks[0]:
        advance(ledger, part, leads, Stage.BEGUN)
    ended = ledger.run(
        "SELECT lead, stage, version NOTNULL OR NOT EXISTS "
        f"(SELECT 1 FROM runs WHERE runs.part = prompts.part AND seq = prompts.lead AND state = {LIVE}) "
        f"FROM prompts WHERE part = ? AND lead IN {EACH} AND {IN_QUEUE} "
        f"AND NOT EXISTS (SELECT 1 FROM todo WHERE task IN {EACH} AND {_OWN_ROWS})",
        *(part, leads, tasks),
    ).fetchall()
    # No other task can prove to be the trainer if this one gave a version, or if the rows have left.
    had = {lead: is_certain for lead, stage, is_certain in ended if stage == Stage.BEGUN}
    advance(ledger, part, [lead for lead in had if had[lead]], Stage.TRAINED)
    advance(ledger, part, list(had), Stage.PRESUMED)
    return live_runs(ledger, part, give_back(ledger, part, [lead for lead, _, _ in ended]))


def give_back(ledger: QueueIndex, part: int, leads: list[int]) -> list[int]:
    """Returns those groups that an open stream will sample again. Until it has, it is not done."""
    reopened = ledger.run(
        "SELECT lead, writer FROM prompts CROSS JOIN writers ON name = writer "
        f"WHERE part = ? AND lead IN {EACH} AND {IN_QUEUE} AND is_open",
        *(part, leads),
    ).fetchall()
    ledger.run(f"UPDATE writers SET is_done = 0 WHERE name IN {EACH}", [writer for _, writer in reopened])
    advance(ledger, part, leads, Stage.RETURNED)
    return [lead for lead, _ in reopened]


def advance(ledger: QueueIndex, part: int, leads: list[int], stage: Stage) -> None:
    """Moves on those groups that are in the queue at an earlier stage, and tells their streams."""
    if leads:
        _tell_streams(
            ledger,
            f"UPDATE prompts SET stage = ? WHERE part = ? AND lead IN {EACH} AND stage < ?",
            *(stage, part, leads, min(stage, Stage.TRAINED)),
        )


def _tell_streams(ledger: QueueIndex, update: str, *arguments: object) -> None:
    """Runs a statement that sets the stages of groups, and makes news of each."""
    if moved := ledger.run(f"{update} RETURNING writer, prompt, stage", *arguments).fetchall():
        ledger.run_many("INSERT INTO news (writer, prompt, stage) VALUES (?, ?, ?)", moved)
        ledger.note_change()


def in_queue(ledger: QueueIndex, part: int) -> list[int]:
    """Returns the lead of each group that the trainer has yet to finish."""
    return ledger.column(f"SELECT lead FROM prompts WHERE part = ? AND {IN_QUEUE}", part)


def live_runs(ledger: QueueIndex, part: int, leads: list[int]) -> list[int]:
    return ledger.column(
        f"SELECT seq FROM prompts CROSS JOIN runs ON runs.part = prompts.part AND {_OWN_ROWS} "
        f"WHERE prompts.part = ? AND prompts.lead IN {EACH} AND state = {LIVE}",
        *(part, leads),
    )


def written_by(ledger: QueueIndex, part: int, writer: str, seqs: list[int]) -> list[int]:
    """Returns those of the runs that belong to groups which this writer would sample again."""
    return ledger.column(
        "SELECT seq FROM runs CROSS JOIN prompts USING (part, lead) "
        f"WHERE part = ? AND seq IN {EACH} AND writer = ? AND {IN_QUEUE}",
        *(part, seqs, writer),
    )
