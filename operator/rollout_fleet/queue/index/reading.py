"""Chooses a batch from the rows that are ready, and leases it. The work grows with the batch alone."""

import json
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain, islice

from rollout_fleet.queue.index import backpressure as backpressure
from rollout_fleet.queue.index import leases, partitions, prompts, row_ranges, tasks
from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex, unsynced
from rollout_fleet.queue.index.tasks import Task
from rollout_fleet.queue.messages import Ask, Grant, Key, NotYet, ReadyRow, Seat
from rollout_fleet.queue.samplers import balance

OFFERED_ROWS = 4096
_READY = "WHERE task = ? AND missing = 0 AND lease IS NULL"

Unit = Sequence[int]
"""The seqs of one row, or of one group."""


@unsynced
def take(ledger: QueueIndex, ask: Ask) -> Grant | NotYet:
    task = tasks.prepare(ledger, ask)
    lease = ledger.value("SELECT id FROM leases WHERE token = ?", ask.token)
    if lease is None and ask.seat:
        lease = _waiting_share(ledger, task, ask.seat)
    if lease is None:
        ranks = ask.seat.ranks if ask.seat else 1
        units = _ready_units(ledger, task, ask.size * ranks, ask.in_groups)
        wanted = ask.min_size * ranks
        if not units or (len(units) < wanted and _may_grow(ledger, task, ask)):
            _check_room(ledger, ask, wanted)
            backpressure.note_wait(ledger, task.id, wanted, ask.in_groups, ask.holding)
            return _not_yet(ledger, task, ask)
        lease = _deal(ledger, task, ask.seat, units) if ask.seat else _lease(ledger, task, units)
    return _grant(ledger, task, ask, lease)


@unsynced
def offer(ledger: QueueIndex, ask: Ask) -> tuple[list[ReadyRow], NotYet]:
    """The oldest ready rows, for a user's sampler, and how things stand if it takes none."""
    task = tasks.prepare(ledger, ask)
    count = max(OFFERED_ROWS, ask.size)
    found = row_ranges.load(ledger, task.part, [unit[0] for unit in _ready_runs(ledger, task, count)])
    lengths = {field: _lengths(ledger, task, field, [run.seq for run in found]) for field in ask.fields}
    rows = [
        ReadyRow(
            key, run.group_key, run.group_size, run.version, {name: lengths[name][seq] for name in lengths}
        )
        for run in found
        for seq, key in enumerate(run.keys, run.seq)
    ]
    return rows[:count], _not_yet(ledger, task, ask)


@unsynced
def decline(ledger: QueueIndex, ask: Ask, offered: int) -> None:
    """A user's sampler took none of that many rows, so it wants more, if more can be offered."""
    wanted = min(offered + 1, max(OFFERED_ROWS, ask.size))
    backpressure.note_wait(ledger, tasks.prepare(ledger, ask).id, wanted, False, ask.holding)


@unsynced
def claim(ledger: QueueIndex, ask: Ask, keys: list[Key]) -> Grant | None:
    """Takes the rows that a user's sampler chose, in its order, unless one of them is no longer there."""
    task = tasks.prepare(ledger, ask)
    if len(known := row_ranges.find_keys(ledger, task.part, keys)) < len(keys):
        return None
    order = [run.seq for run in row_ranges.isolate(ledger, task.part, [known[key] for key in keys])]
    if (lease := ledger.value("SELECT id FROM leases WHERE token = ?", ask.token)) is None:
        if ledger.value(f"SELECT count(*) FROM todo {_READY} AND seq IN {EACH}", task.id, order) < len(order):
            return None
        lease = leases.create(ledger, task.id, order)
    return _grant(ledger, task, ask, lease, order)


@unsynced
def explain(ledger: QueueIndex, ask: Ask) -> str:
    """Why a reader has no batch."""
    task = tasks.prepare(ledger, ask)
    ready = len(_ready_units(ledger, task, OFFERED_ROWS + ask.size, ask.in_groups))
    text = f"{'Whole groups' if ask.in_groups else 'Rows'} that are ready: {ready}."
    if (seq := ledger.value("SELECT seq FROM todo WHERE task = ? AND missing LIMIT 1", task.id)) is not None:
        key = row_ranges.load(ledger, task.part, [seq])[0].keys[0]
        present = ledger.column("SELECT field FROM pieces WHERE part = ? AND seq = ?", task.part, seq)
        text += f" Row {key!r} lacks {sorted(set(ask.fields) - set(present))}, and has {present}."
    if out := ledger.value("SELECT count(*) FROM leases WHERE task = ?", task.id):
        text += f" Batches that are out: {out}."
    return text


def _check_room(ledger: QueueIndex, ask: Ask, wanted: int) -> None:
    """A group to come may have a single row."""
    max_rows = ledger.value("SELECT max_rows FROM queue")
    if wanted > max_rows and not partitions.ending(ledger, ask.partition).is_finished:
        raise ValueError(f"This batch needs room for {wanted} rows, and the queue's max_rows is {max_rows}.")


def _ready_runs(ledger: QueueIndex, task: Task, rows: int) -> list[range]:
    """The oldest, until they have that many rows."""
    found = []
    oldest = f"SELECT seq, rows FROM todo INDEXED BY todo_ready {_READY} ORDER BY seq"
    with closing(ledger.run(oldest, task.id)) as ready:
        while rows > 0 and (run := ready.fetchone()):
            found.append(range(run[0], run[0] + run[1]))
            rows -= run[1]
    return found


def _ready_units(ledger: QueueIndex, task: Task, count: int, in_groups: bool) -> list[Unit]:
    """The oldest rows, or the oldest whole groups. A row with no group is a group by itself."""
    if not in_groups:
        return [(seq,) for seq in islice(chain.from_iterable(_ready_runs(ledger, task, count)), count)]
    units: list[Unit] = []
    oldest = (
        "SELECT group_size, (SELECT json_group_array(json_array(seq, seq + rows)) FROM todo "
        "INDEXED BY todo_ready_groups "
        "WHERE task = ?1 AND lead = whole.lead AND missing = 0 AND lease IS NULL) "
        "FROM ready_groups AS whole INDEXED BY whole_groups "
        "WHERE task = ?1 AND rows >= group_size ORDER BY lead"
    )
    with closing(ledger.run(oldest, task.id)) as ready:
        while len(units) < count and (group := ready.fetchone()):
            seqs = sorted(seq for span in json.loads(group[1]) for seq in range(*span))
            units += [(seq,) for seq in seqs] if group[0] == 1 else [seqs]
    return units[:count]


def _lease(ledger: QueueIndex, task: Task, units: Iterable[Unit]) -> int:
    chosen = row_ranges.isolate(ledger, task.part, sorted(chain.from_iterable(units)))
    return leases.create(ledger, task.id, [run.seq for run in chosen])


def _may_grow(ledger: QueueIndex, task: Task, ask: Ask) -> bool:
    """Whether more rows may become ready. A group that lacks rows when its partition ends never will."""
    if not partitions.ending(ledger, ask.partition).is_finished:
        return True
    members = (
        "SELECT sum(rows) FROM runs INDEXED BY runs_by_group WHERE part = ?2 AND group_key = own.group_key"
    )
    return bool(
        ledger.value(
            "SELECT 1 FROM todo CROSS JOIN runs AS own ON own.part = ?2 AND own.seq = todo.seq "
            "WHERE task = ?1 AND missing AND lease IS NULL "
            f"AND (NOT ?3 OR own.group_size IN (1, ({members}))) LIMIT 1",
            *(task.id, task.part, ask.in_groups),
        )
    )


def _not_yet(ledger: QueueIndex, task: Task, ask: Ask) -> NotYet:
    """A reader outlasts the leases whose rows would come to it if their holder died.

    Those that it holds are excepted, and then the parked ones too, since their holders may be waiting for it.
    """
    may_return = ledger.value(
        "SELECT 1 FROM leases WHERE task = ?1 AND ifnull(rank = ?2 OR ranks != ?3, 1) AND (token IS NULL "
        "OR NOT (token IN (SELECT value FROM json_each(?4)) OR (is_parked AND ?5))) LIMIT 1",
        *(task.id, *(ask.seat[:2] if ask.seat else (None, 0)), ask.holding, bool(ask.holding)),
    )
    may_grow, failure = _may_grow(ledger, task, ask), partitions.ending(ledger, ask.partition).failure
    is_over = not (may_return or may_grow or _may_be_sampled_again(ledger, task, ask))
    if is_over and not task.is_trainer:
        # A worker that has ended gives no fields to a group that comes later, so none may come.
        ledger.run(
            "UPDATE writers SET is_open = 0 WHERE part_name = ? AND is_open "
            "AND (SELECT has_workers FROM partitions WHERE id = ?)",
            *(ask.partition, task.part),
        )
    return NotYet(ledger.changes(), is_over, failure, may_grow)


def _may_be_sampled_again(ledger: QueueIndex, task: Task, ask: Ask) -> bool:
    """Whether the trainer may yet find a group stale. Other tasks stay until then, for its successor."""
    return not task.is_trainer and bool(
        ledger.value(
            "SELECT 1 FROM writers, tasks WHERE part_name = ? AND is_open AND is_read "
            f"AND id IN {EACH} "
            "AND ifnull(min_version, json_extract(last_ask, '$.max_staleness')) NOTNULL "
            "AND EXISTS (SELECT 1 FROM todo WHERE task = id)",
            *(ask.partition, list(task.trainers)),
        )
    )


def _waiting_share(ledger: QueueIndex, task: Task, seat: Seat) -> int | None:
    oldest = "SELECT min(id) FROM leases WHERE task = ? AND rank = ? AND token IS NULL"
    share: int | None = ledger.value(oldest, task.id, seat.rank)
    return share


def _deal(ledger: QueueIndex, task: Task, seat: Seat, units: list[Unit]) -> int:
    """Every rank gets a share, even if it is empty. Returns that of the rank that asked."""
    lengths = _lengths(ledger, task, seat.by, list(chain.from_iterable(units)))
    shares = balance([sum(lengths[seq] for seq in unit) for unit in units], seat.ranks)
    owners = {seq: rank for rank, share in enumerate(shares) for place in share for seq in units[place]}
    cuts = [seq for seq, rank in owners.items() if owners.get(seq - 1) != rank]
    dealt: list[list[int]] = [[] for _ in shares]
    for run in row_ranges.isolate(ledger, task.part, sorted(owners), cuts):
        dealt[owners[run.seq]].append(run.seq)
    ledger.note_change()
    return [leases.create(ledger, task.id, seqs, rank, seat.ranks) for rank, seqs in enumerate(dealt)][
        seat.rank
    ]


def _lengths(ledger: QueueIndex, task: Task, field: str, seqs: list[int]) -> dict[int, int]:
    """Of each row of the runs that begin at any of these."""
    pieces = row_ranges.load_pieces(ledger, task.part, field, seqs)
    return {
        seq: length
        for first, piece in pieces.items()
        for seq, length in enumerate(piece.table["length"].tolist(), first)
    }


def _grant(ledger: QueueIndex, task: Task, ask: Ask, lease: int, order: list[int] | None = None) -> Grant:
    ledger.run(
        "UPDATE leases SET token = ?, seconds = ?, deadline = ? WHERE id = ?",
        *(ask.token, ask.lease_seconds, ledger.now() + ask.lease_seconds, lease),
    )
    backpressure.end_wait(ledger, task.id, [ask.token, *ask.holding])
    # A share may have been dealt to a reader that asked for other fields.
    ledger.run("UPDATE todo SET lease = NULL WHERE lease = ? AND missing", lease)
    if task.trainers[:1] == (task.id,):
        prompts.note_grant(
            ledger, task.part, [ask.token, *ask.holding], ask.version[1] if ask.version else None
        )
    seqs = ledger.column("SELECT seq FROM todo WHERE lease = ?", lease)
    places = {seq: place for place, seq in enumerate(order or ())}
    held = row_ranges.load(ledger, task.part, seqs)
    held.sort(key=lambda run: run.lead if ask.in_groups else places.get(run.seq, 0))
    pieces = {field: row_ranges.load_pieces(ledger, task.part, field, seqs) for field in ask.fields}
    grant = Grant([], [], [], {field: [each[run.seq] for run in held] for field, each in pieces.items()})
    for run in held:
        grant.keys.extend(run.keys)
        grant.groups.extend([run.group_key] * run.rows)
        grant.versions.extend([run.version] * run.rows)
    return grant
