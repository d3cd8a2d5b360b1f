"""Chooses a batch from the rows that are ready, and leases it. The work grows with the batch alone.

`take` serves the built-in samplers in one transaction. A user's function cannot run inside a transaction, so
it is served by `offer`, and then by `claim` or `decline`.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain, islice

from rollout_fleet.queue.index import backpressure, endings, leases, partitions, prompts, row_ranges, tasks
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex, unsynced
from rollout_fleet.queue.index.tasks import Task
from rollout_fleet.queue.messages import BalancedRank, Grant, Key, NotYet, ReadRequest, ReadyRow
from rollout_fleet.queue.samplers import balance
from rollout_fleet.runtime import clock

OFFERED_ROWS = 4096
"""A user's sampler sees so many rows at most, unless its batch is larger."""
_IS_READY = "task = ? AND missing = 0 AND lease IS NULL"

Unit = Sequence[int]
"""What a batch's size counts: the seq of one row, or the seqs of one whole group."""


@unsynced
def take(index: QueueIndex, request: ReadRequest) -> Grant | NotYet:
    """Leases the oldest ready rows or groups, if there are enough or no more will come."""
    task = tasks.prepare(index, request)
    lease = leases.find(index, request.token)
    if lease is None and request.balanced:
        lease = _waiting_share(index, task, request.balanced.rank)
    if lease is not None:
        return _grant(index, task, request, lease)

    units = _ready_units(index, task, request.size * request.ranks, request.in_groups)
    wanted = request.min_size * request.ranks
    if not units or (len(units) < wanted and endings.may_grow(index, task, request)):
        _check_batch_can_fit(index, request.partition, wanted)
        backpressure.note_wait(index, task.id, wanted, in_groups=request.in_groups, holding=request.holding)
        return endings.not_yet(index, task, request)
    lease = _deal(index, task, request.balanced, units) if request.balanced else _lease(index, task, units)
    return _grant(index, task, request, lease)


@unsynced
def offer(index: QueueIndex, request: ReadRequest) -> tuple[list[ReadyRow], NotYet]:
    """Returns the oldest ready rows for a user's sampler, and the answer to give if it takes none."""
    task = tasks.prepare(index, request)
    count = max(OFFERED_ROWS, request.size)
    firsts = [seqs.start for seqs in _ready_ranges(index, task, count)]
    lengths = {field: _lengths(index, task, field, firsts) for field in request.fields}
    rows = [
        ReadyRow(
            id=key,
            group=row_range.group_key,
            group_size=row_range.group_size,
            version=row_range.version,
            lengths={field: lengths[field][seq] for field in lengths},
        )
        for row_range in row_ranges.load(index, task.part, firsts)
        for seq, key in enumerate(row_range.keys, row_range.seq)
    ]
    return rows[:count], endings.not_yet(index, task, request)


@unsynced
def decline(index: QueueIndex, request: ReadRequest, offered: int) -> None:
    """Records that a user's sampler took none of so many rows, and so waits for at least one more."""
    task = tasks.prepare(index, request)
    wanted = min(offered + 1, max(OFFERED_ROWS, request.size))
    backpressure.note_wait(index, task.id, wanted, in_groups=False, holding=request.holding)


@unsynced
def claim(index: QueueIndex, request: ReadRequest, keys: list[Key]) -> Grant | None:
    """Leases the rows that a user's sampler chose, in its order. Returns None if one is no longer ready."""
    task = tasks.prepare(index, request)
    known = row_ranges.find_keys(index, task.part, keys)
    if len(known) < len(keys):
        return None
    order = [each.seq for each in row_ranges.isolate(index, task.part, [known[key] for key in keys])]
    lease = leases.find(index, request.token)
    if lease is None:
        ready = index.value(f"SELECT count(*) FROM todo WHERE {_IS_READY} AND seq IN {LIST}", task.id, order)
        if ready < len(order):
            return None
        lease = leases.create(index, task.id, order)
    return _grant(index, task, request, lease, order)


@unsynced
def explain(index: QueueIndex, request: ReadRequest) -> str:
    """Returns sentences that tell a user why the read found no batch."""
    task = tasks.prepare(index, request)
    ready = len(_ready_units(index, task, OFFERED_ROWS + request.size, request.in_groups))
    text = f"{'Whole groups' if request.in_groups else 'Rows'} that are ready: {ready}."
    incomplete = index.value("SELECT seq FROM todo WHERE task = ? AND missing LIMIT 1", task.id)
    if incomplete is not None:
        key = row_ranges.load(index, task.part, [incomplete])[0].keys[0]
        present = index.column("SELECT field FROM pieces WHERE part = ? AND seq = ?", task.part, incomplete)
        text += f" Row {key!r} lacks {sorted(set(request.fields) - set(present))}, and has {present}."
    if leased := index.value("SELECT count(*) FROM leases WHERE task = ?", task.id):
        text += f" Batches that are out: {leased}."
    return text


def _check_batch_can_fit(index: QueueIndex, partition: str, wanted: int) -> None:
    """Raises if the batch is over `max_rows`. A group counts as one row, since it may have no more."""
    max_rows = index.value("SELECT max_rows FROM queue")
    if wanted > max_rows and not partitions.status(index, partition).is_finished:
        raise ValueError(f"This batch needs room for {wanted} rows, and the queue's max_rows is {max_rows}.")


def _ready_ranges(index: QueueIndex, task: Task, rows: int) -> list[range]:
    """Returns the seqs of the oldest ready ranges, as many as it takes to have that many rows."""
    found = []
    oldest_first = f"SELECT seq, rows FROM todo INDEXED BY todo_ready WHERE {_IS_READY} ORDER BY seq"
    with closing(index.execute(oldest_first, task.id)) as ready:
        while rows > 0 and (record := ready.fetchone()):
            seq, count = record
            found.append(range(seq, seq + count))
            rows -= count
    return found


def _ready_units(index: QueueIndex, task: Task, count: int, in_groups: bool) -> list[Unit]:
    """Returns the oldest ready rows, or the oldest whole groups. A row with no group is a group of one."""
    if not in_groups:
        return [(seq,) for seq in islice(chain.from_iterable(_ready_ranges(index, task, count)), count)]
    spans_of_group = (
        "SELECT json_group_array(json_array(seq, seq + rows)) FROM todo INDEXED BY todo_ready_groups "
        "WHERE task = ?1 AND lead = whole.lead AND missing = 0 AND lease IS NULL"
    )
    oldest_first = (
        f"SELECT group_size, ({spans_of_group}) FROM ready_groups AS whole INDEXED BY whole_groups "
        "WHERE task = ?1 AND rows >= group_size ORDER BY lead"
    )
    units: list[Unit] = []
    with closing(index.execute(oldest_first, task.id)) as ready:
        while len(units) < count and (record := ready.fetchone()):
            group_size, spans = record
            seqs = sorted(seq for start, end in json.loads(spans) for seq in range(start, end))
            units += [(seq,) for seq in seqs] if group_size == 1 else [seqs]
    return units[:count]


def _lease(index: QueueIndex, task: Task, units: Iterable[Unit]) -> int:
    chosen = row_ranges.isolate(index, task.part, sorted(chain.from_iterable(units)))
    return leases.create(index, task.id, [each.seq for each in chosen])


def _waiting_share(index: QueueIndex, task: Task, rank: int) -> int | None:
    """Returns the oldest lease that was dealt to this rank and that it does not hold yet."""
    lease: int | None = index.value(
        "SELECT min(id) FROM leases WHERE task = ? AND rank = ? AND token IS NULL", task.id, rank
    )
    return lease


def _deal(index: QueueIndex, task: Task, balanced: BalancedRank, units: list[Unit]) -> int:
    """Makes a lease for every rank's share, even an empty one. Returns that of the rank that asked."""
    lengths = _lengths(index, task, balanced.by, list(chain.from_iterable(units)))
    shares = balance([sum(lengths[seq] for seq in unit) for unit in units], balanced.ranks)
    rank_of = {
        seq: rank for rank, share in enumerate(shares) for position in share for seq in units[position]
    }

    cuts = [seq for seq, rank in rank_of.items() if rank_of.get(seq - 1) != rank]
    ranges_by_rank: list[list[int]] = [[] for _ in shares]
    for row_range in row_ranges.isolate(index, task.part, sorted(rank_of), cuts):
        ranges_by_rank[rank_of[row_range.seq]].append(row_range.seq)

    dealt = [
        leases.create(index, task.id, seqs, rank, balanced.ranks) for rank, seqs in enumerate(ranges_by_rank)
    ]
    index.note_change()
    return dealt[balanced.rank]


def _lengths(index: QueueIndex, task: Task, field: str, seqs: list[int]) -> dict[int, int]:
    """Returns the field's length in each row, by seq, of the ranges that begin at any of `seqs`."""
    pieces = row_ranges.load_pieces(index, task.part, field, seqs)
    return {
        seq: length
        for first, piece in pieces.items()
        for seq, length in enumerate(piece.table["length"].tolist(), first)
    }


def _grant(
    index: QueueIndex, task: Task, request: ReadRequest, lease: int, order: Sequence[int] = ()
) -> Grant:
    """Gives the lease to the reader, and returns its rows. `order` is that of a user's sampler."""
    index.execute(
        "UPDATE leases SET token = ?, seconds = ?, deadline = ? WHERE id = ?",
        request.token,
        request.lease_seconds,
        clock.time() + request.lease_seconds,
        lease,
    )
    readers_tokens = [request.token, *request.holding]
    backpressure.end_wait(index, task.id, readers_tokens)
    # A share may have been dealt when the task asked for other fields, so not all of it need be ready.
    index.execute("UPDATE todo SET lease = NULL WHERE lease = ? AND missing", lease)
    if task.sets_pace:
        _, version = request.version or (None, None)
        prompts.note_grant(index, task.part, readers_tokens, version)
    return _describe_lease(index, task, request, lease, order)


def _describe_lease(
    index: QueueIndex, task: Task, request: ReadRequest, lease: int, order: Sequence[int]
) -> Grant:
    seqs = index.column("SELECT seq FROM todo WHERE lease = ?", lease)
    ranges = row_ranges.load(index, task.part, seqs)
    if request.in_groups:
        ranges.sort(key=lambda each: each.lead)
    elif order:
        positions = {seq: position for position, seq in enumerate(order)}
        ranges.sort(key=lambda each: positions.get(each.seq, 0))

    grant = Grant(keys=[], groups=[], versions=[], pieces={})
    for row_range in ranges:
        grant.keys.extend(row_range.keys)
        grant.groups.extend([row_range.group_key] * row_range.rows)
        grant.versions.extend([row_range.version] * row_range.rows)
    for field in request.fields:
        pieces = row_ranges.load_pieces(index, task.part, field, seqs)
        grant.pieces[field] = [pieces[each.seq] for each in ranges]
    return grant
