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
