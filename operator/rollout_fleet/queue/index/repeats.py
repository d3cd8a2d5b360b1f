"""Checks a write of fields that rows already have. The same value again is harmless, and another is not."""

import logging

from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.index.row_ranges import RowRange
from rollout_fleet.queue.index.sqlite.database import QueueIndex
from rollout_fleet.queue.storage.pieces import Piece

log = logging.getLogger("rollout_fleet")


def check(ledger: QueueIndex, part: int, run: RowRange, field: str, piece: Piece, token: str | None) -> None:
    """Raises unless the run already has these values.

    A batch that was handed out again is the exception. Its task redoes work that may not come out the same,
    such as a judge's score, and refusing that would stop every reader of the batch in turn.
    """
    ((is_redone, *stored),) = ledger.run(
        "SELECT token != ?1 AND task = (SELECT task FROM leases WHERE token = ?1), "
        "name, start, entries, forms FROM pieces CROSS JOIN chunks ON chunks.id = chunk "
        "WHERE pieces.part = ?2 AND seq = ?3 AND field = ?4",
        *(token, part, run.seq, field),
    )
    if (place := Piece(*stored).first_difference(piece)) is None:
        return
    row = run.keys[place]
    if not is_redone:
        raise QueueError(
            f"Row {row!r} already has another value in the field {field!r}, so nothing was written. A field "
            "is written once. Give this one another name."
        )
    log.warning("Row %r keeps the %r that its task wrote before its batch was handed out again.", row, field)
