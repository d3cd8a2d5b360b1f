"""Runs: consecutive rows that have been treated alike so far, which the ledger keeps as one record.

A run has one piece for each of its fields and at most one entry in each task's list, all under the seq of its
first row. Before some of its rows are treated apart, it is split in all three tables.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import msgpack

from rollout_fleet.queue.index.sqlite.database import EACH, QueueIndex
from rollout_fleet.queue.messages import Key
from rollout_fleet.queue.storage.pieces import Piece


class RowRange(NamedTuple):
    seq: int
    rows: int
    group_key: Key | None
    lead: int
    group_size: int
    epoch: int | None
    version: int | None
    state: int
    packed_keys: bytes

    @property
    def keys(self) -> list[Key]:
        """Empty once the rows have left."""
        return list(msgpack.decode(self.packed_keys))


def pack_keys(keys: Sequence[Key]) -> bytes:
    return msgpack.encode(keys)


def insert(ledger: QueueIndex, part: int, runs: Iterable[RowRange]) -> None:
    ledger.run_many("REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", [(part, *run) for run in runs])


def load(ledger: QueueIndex, part: int, seqs: list[int]) -> list[RowRange]:
    """The runs that begin at any of these."""
    found = ledger.run(f"SELECT * FROM runs WHERE part = ? AND seq IN {EACH} ORDER BY seq", part, seqs)
    return [RowRange(*row[1:]) for row in found]


def load_pieces(ledger: QueueIndex, part: int, field: str, seqs: list[int]) -> dict[int, Piece]:
    found = ledger.run(
        "SELECT seq, name, start, entries, forms FROM pieces CROSS JOIN chunks ON chunks.id = chunk "
        f"WHERE pieces.part = ? AND field = ? AND seq IN {EACH}",
        *(part, field, seqs),
    )
    return {row[0]: Piece(*row[1:]) for row in found}


def find_keys(ledger: QueueIndex, part: int, keys: list[Key]) -> dict[Key, int]:
    """The seq of each that the partition has had."""
    return dict(ledger.run(f"SELECT key, seq FROM keys WHERE part = ? AND key IN {EACH}", part, keys))


def isolate(ledger: QueueIndex, part: int, seqs: list[int], cuts: Iterable[int] = ()) -> list[RowRange]:
    """Returns runs that have just these rows, in this order. A run also begins at each of `cuts`."""
    if not seqs:
        return []
    jumps = [
        point for before, after in pairwise(seqs) if after != before + 1 for point in (before + 1, after)
    ]
    _split(ledger, part, {seqs[0], *jumps, seqs[-1] + 1, *cuts})
    starts = [seqs[0], *jumps[1::2]]
    ends = [*jumps[::2], seqs[-1] + 1]
    between = "SELECT * FROM runs WHERE part = ? AND seq >= ? AND seq < ? ORDER BY seq"
    return [
        RowRange(*row[1:])
        for span in zip(starts, ends, strict=True)
        for row in ledger.run(between, part, *span)
    ]


def _split(ledger: QueueIndex, part: int, points: set[int]) -> None:
    inside = defaultdict(list)
    for seq, point in ledger.run(
        "SELECT seq, value FROM json_each(?2) CROSS JOIN runs ON part = ?1 "
        "AND seq = (SELECT max(seq) FROM runs WHERE part = ?1 AND seq <= value) "
        "WHERE seq < value AND value < seq + rows",
        *(part, sorted(points)),
    ):
        inside[seq].append(point - seq)
    for run in load(ledger, part, list(inside)) if inside else ():
        _split_run(ledger, part, run, [0, *sorted(inside[run.seq]), run.rows])


def _split_run(ledger: QueueIndex, part: int, run: RowRange, bounds: list[int]) -> None:
    keys = run.keys
    parts = [
        run._replace(
            seq=run.seq + first,
            rows=end - first,
            lead=run.seq + first if run.group_key is None else run.lead,
            packed_keys=pack_keys(keys[first:end]),
        )
        for first, end in pairwise(bounds)
    ]
    insert(ledger, part, parts)
    for field, chunk, *rest in ledger.run(
        "SELECT field, chunk, start, entries, forms FROM pieces WHERE part = ? AND seq = ?", part, run.seq
    ).fetchall():
        cut = zip(parts, Piece("", *rest).cut(bounds), strict=True)
        insert_pieces(ledger, part, [(each.seq, field, chunk, piece) for each, piece in cut])
    for task, missing, lease in ledger.run(
        "SELECT task, missing, lease FROM todo "
        "WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq = ?",
        *(part, run.seq),
    ).fetchall():
        insert_todo(ledger, task, parts, missing, lease)


def insert_pieces(ledger: QueueIndex, part: int, pieces: Iterable[tuple[int, str, int, Piece]]) -> None:
    """Each comes with its run's seq, its field, and its chunk's id."""
    ledger.run_many(
        "REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (part, seq, field, chunk, piece.rows, piece.size, piece.start, piece.entries, piece.tensor_specs)
            for seq, field, chunk, piece in pieces
        ],
    )


def insert_todo(
    ledger: QueueIndex, task: int, runs: Iterable[RowRange], missing: int, lease: int | None = None
) -> None:
    ledger.run_many(
        "REPLACE INTO todo VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (task, run.seq, run.rows, run.lead, run.group_size, run.epoch, run.version, missing, lease)
            for run in runs
        ],
    )
