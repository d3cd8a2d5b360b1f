"""The errors that a queue raises."""

import errno
from collections.abc import Sequence
from pathlib import Path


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


class IndexBusy(QueueError):
    """Another thread or process has the index locked."""


class IndexFull(QueueError):
    """The disk has no room for the index's own records."""


class StreamStopped(QueueError):
    """A stream that writes to the partition has stopped on an error."""


def as_write_error(error: OSError, folder: Path) -> Exception:
    """Returns `DiskFull` if a write to the queue in `folder` failed for lack of room, or else the error."""
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return error
    return DiskFull(
        f"The disk of {folder} is full, so nothing was written. The queue can still be read, cleared and "
        "deleted. Set max_bytes to keep it within the disk."
    )
