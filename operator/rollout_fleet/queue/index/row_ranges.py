"""Row ranges: consecutive rows that have been treated alike so far, which the index keeps as one record.

So a write or a read of a thousand rows may cost no more statements than one of a single row. A range has a
record in `runs`, one in `pieces` for each of its fields, and at most one in `todo` for each task, all under
the seq of its first row. Before some of its rows are treated apart, it is split in all three tables.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec import msgpack

from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.messages import Key
from rollout_fleet.queue.storage.pieces import Piece


class RowRange(NamedTuple):
    """A record of the table `runs`, without its partition."""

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
        """The rows' ids, or none once the rows have left the queue."""
        return list(msgpack.decode(self.packed_keys))


class PieceRecord(NamedTuple):
    """One field of one range, as the table `pieces` takes it."""

    seq: int
    field: str
    chunk_id: int
    piece: Piece


def pack_keys(keys: Sequence[Key]) -> bytes:
    return msgpack.encode(keys)


def load(index: QueueIndex, part: int, seqs: list[int]) -> list[RowRange]:
    """Returns the ranges that begin at any of these seqs, oldest first."""
    found = index.execute(f"SELECT * FROM runs WHERE part = ? AND seq IN {LIST} ORDER BY seq", part, seqs)
    return [RowRange(*record[1:]) for record in found]


def load_pieces(index: QueueIndex, part: int, field: str, seqs: list[int]) -> dict[int, Piece]:
    """Returns the field's piece for each range that begins at any of these seqs."""
    found = index.execute(
        "SELECT seq, name, start, entries, forms FROM pieces CROSS JOIN chunks ON chunks.id = chunk "
        f"WHERE pieces.part = ? AND field = ? AND seq IN {LIST}",
        part,
        field,
        seqs,
    )
    return {record[0]: Piece(*record[1:]) for record in found}


def find_keys(index: QueueIndex, part: int, keys: list[Key]) -> dict[Key, int]:
    """Returns the seq of each of these rows that the partition has, or has had."""
    return dict(index.execute(f"SELECT key, seq FROM keys WHERE part = ? AND key IN {LIST}", part, keys))


def insert(index: QueueIndex, part: int, ranges: Iterable[RowRange]) -> None:
    index.execute_many(
        "REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", [(part, *each) for each in ranges]
    )


def insert_pieces(index: QueueIndex, part: int, records: Iterable[PieceRecord]) -> None:
    index.execute_many(
        "REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (part, seq, field, chunk_id, piece.rows, piece.size, piece.start, piece.entries, piece.encodings)
            for seq, field, chunk_id, piece in records
        ],
    )


def insert_todo(
    index: QueueIndex, task: int, ranges: Iterable[RowRange], missing: int, lease: int | None = None
) -> None:
    """Puts the ranges on the task's list. Each lacks `missing` of the fields that the task reads."""
    index.execute_many(
        "REPLACE INTO todo VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
        [
            (task, each.seq, each.rows, each.lead, each.group_size, each.epoch, each.version, missing, lease)
            for each in ranges
        ],
    )


def isolate(index: QueueIndex, part: int, seqs: list[int], cuts: Iterable[int] = ()) -> list[RowRange]:
    """Splits ranges until some have exactly these rows, and returns those in the order of `seqs`.

    A range also begins at each of `cuts`.
    """
    if not seqs:
        return []
    jumps = [(before, after) for before, after in pairwise(seqs) if after != before + 1]
    starts = [seqs[0], *(after for _, after in jumps)]
    ends = [*(before + 1 for before, _ in jumps), seqs[-1] + 1]
    _split_at(index, part, {*starts, *ends, *cuts})
    between = "SELECT * FROM runs WHERE part = ? AND seq >= ? AND seq < ? ORDER BY seq"
    return [
        RowRange(*record[1:])
        for start, end in zip(starts, ends, strict=True)
        for record in index.execute(between, part, start, end)
    ]


def _split_at(index: QueueIndex, part: int, points: set[int]) -> None:
    """Makes a range begin at each of these seqs."""
    points_inside_ranges = index.execute(
        "SELECT seq, value FROM json_each(?2) CROSS JOIN runs ON part = ?1 "
        "AND seq = (SELECT max(seq) FROM runs WHERE part = ?1 AND seq <= value) "
        "WHERE seq < value AND value < seq + rows",
        part,
        sorted(points),
    )
    offsets = defaultdict(list)
    for seq, point in points_inside_ranges:
        offsets[seq].append(point - seq)
    if offsets:
        for whole in load(index, part, list(offsets)):
            _split_range(index, part, whole, [0, *sorted(offsets[whole.seq]), whole.rows])


def _split_range(index: QueueIndex, part: int, whole: RowRange, bounds: list[int]) -> None:
    """Replaces a range by one for the rows between each two neighbouring bounds."""
    keys = whole.keys
    ranges = [
        whole._replace(
            seq=whole.seq + first,
            rows=end - first,
            lead=whole.seq + first if whole.group_key is None else whole.lead,
            packed_keys=pack_keys(keys[first:end]),
        )
        for first, end in pairwise(bounds)
    ]
    insert(index, part, ranges)

    fields = index.execute(
        "SELECT field, chunk, start, entries, forms FROM pieces WHERE part = ? AND seq = ?", part, whole.seq
    ).fetchall()
    for field, chunk_id, start, entries, encodings in fields:
        pieces = zip(ranges, Piece("", start, entries, encodings).cut(bounds), strict=True)
        insert_pieces(index, part, [PieceRecord(each.seq, field, chunk_id, piece) for each, piece in pieces])

    tasks = index.execute(
        "SELECT task, missing, lease FROM todo "
        "WHERE task IN (SELECT id FROM tasks WHERE part = ?) AND seq = ?",
        part,
        whole.seq,
    ).fetchall()
    for task, missing, lease in tasks:
        insert_todo(index, task, ranges, missing, lease)
