"""The errors that a user of a queue may want to tell apart."""

from collections.abc import Sequence


class QueueError(Exception):
    """The base of all errors that come from a queue or its store."""


class LeaseLost(QueueError):
    """The batch's lease ran out, and its rows were put back for another reader."""


class RowsLost(QueueError):
    """The store no longer has the values of the rows `ids`. They have left the queue, and the rest go on."""

    def __init__(self, message: str, ids: Sequence[str | int] = ()) -> None:
        super().__init__(message)
        self.ids = list(ids)


class DiskFull(QueueError):
    """A write was refused, since the queue's disk has no room for it."""


class LedgerBusy(QueueError):
    """Another thread or process has the ledger locked."""


class LedgerFull(QueueError):
    """The disk has no room for the ledger's own records."""


class StreamStopped(QueueError):
    """A stream that writes to the partition has raised an error, and stands still."""
