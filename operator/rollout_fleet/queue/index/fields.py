"""Records where a write's values are.

A row's field is written once. The same value again is harmless, which makes a write safe to repeat, and
another value is an error.
"""

import logging
from bisect import bisect_left, bisect_right
from collections import Counter

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index import row_ranges
from rollout_fleet.queue.index.row_ranges import PieceRecord, RowRange
from rollout_fleet.queue.index.sqlite.database import LIST, QueueIndex
from rollout_fleet.queue.messages import WriteRequest
from rollout_fleet.queue.storage.pieces import Piece

log = logging.getLogger("rollout_fleet")

StoredFields = set[tuple[int, str]]
"""The fields that ranges had before a write, each as the range's seq and the field's name."""


def find_stored(index: QueueIndex, part: int, seqs: list[int]) -> StoredFields:
    return set(index.execute(f"SELECT seq, field FROM pieces WHERE part = ? AND seq IN {LIST}", part, seqs))


def add(
    index: QueueIndex, part: int, write: WriteRequest, ranges: dict[int, RowRange], stored: StoredFields
) -> None:
    """Gives the write's pieces to its live ranges, which come by the position of their first row."""
    reserved = f"SELECT name, id FROM chunks WHERE name IN {LIST} AND due > 0"
    chunk_ids = dict(index.execute(reserved, write.chunks))
    bounds = sorted({bound for first, each in ranges.items() for bound in (first, first + each.rows)})

    records = []
    for field, pieces in write.pieces.items():
        for first, piece in _cut(pieces, bounds).items():
            row_range = ranges.get(first)
            if row_range is None:
                continue  # these rows have left the queue
            if (row_range.seq, field) in stored:
                _check_repeat(index, part, row_range, field, piece, write.token)
            elif piece.chunk in chunk_ids:
                records.append(PieceRecord(row_range.seq, field, chunk_ids[piece.chunk], piece))
            else:
                raise QueueError("The values of this write were deleted before it was recorded. Repeat it.")
    row_ranges.insert_pieces(index, part, records)
    _count_usage(index, part, records, write.token)


def _count_usage(index: QueueIndex, part: int, records: list[PieceRecord], token: str | None) -> None:
    """Records how many values of each chunk are in use, and how many bytes the partition has gained."""
    cells: Counter[int] = Counter()
    for record in records:
        cells[record.chunk_id] += record.piece.rows
    index.execute_many(
        "UPDATE chunks SET part = ?1, cells = ?2, token = ?3, "
        "task = (SELECT task FROM leases WHERE token = ?3) WHERE id = ?4",
        [(part, count, token, chunk_id) for chunk_id, count in cells.items()],
    )
    size = sum(record.piece.size for record in records)
    index.execute("UPDATE partitions SET bytes = bytes + ? WHERE id = ?", size, part)


def _cut(pieces: list[Piece], bounds: list[int]) -> dict[int, Piece]:
    """Returns a field's pieces, cut again at `bounds`, by the position of their first row."""
    cut: dict[int, Piece] = {}
    first = 0
    for piece in pieces:
        inner = bounds[bisect_right(bounds, first) : bisect_left(bounds, first + piece.rows)]
        parts = piece.cut([0, *(bound - first for bound in inner), piece.rows]) if inner else [piece]
        cut.update(zip([first, *inner], parts, strict=True))
        first += piece.rows
    return cut


def _check_repeat(
    index: QueueIndex, part: int, row_range: RowRange, field: str, piece: Piece, token: str | None
) -> None:
    """Raises unless the range already has these very values.

    A batch that was handed out again is the exception. Its task redoes work that may not come out the same,
    such as a judge's score, and refusing that would stop every reader of the batch in turn.
    """
    ((is_redone, *stored),) = index.execute(
        "SELECT token != ?1 AND task = (SELECT task FROM leases WHERE token = ?1), "
        "name, start, entries, forms FROM pieces CROSS JOIN chunks ON chunks.id = chunk "
        "WHERE pieces.part = ?2 AND seq = ?3 AND field = ?4",
        token,
        part,
        row_range.seq,
        field,
    )
    position = Piece(*stored).first_difference(piece)
    if position is None:
        return
    key = row_range.keys[position]
    if not is_redone:
        raise QueueError(
            f"Row {key!r} already has another value in the field {field!r}, so nothing was written. A field "
            "is written once. Give this one another name."
        )
    log.warning("Row %r keeps the %r that its task wrote before its batch was handed out again.", key, field)
