"""The errors that say what is wrong with a set of weights."""

from typing import NamedTuple


class BadWeights(ValueError):
    """The weights cannot be served. The message names the file or tensor at fault."""


class WriteProgress(NamedTuple):
    """How far a writer has come, as a reader sees it."""

    path: str
    """The first file or folder that is not whole."""
    nbytes: int | None = None
    """The size of that file, or None if it is not there."""


class IncompleteWeights(BadWeights):
    """Files are missing or cut short, as they also are while a writer is still at work.

    A reader that tries again and finds another `progress` knows that the writer is worth waiting for.
    """

    def __init__(self, message: str, progress: WriteProgress) -> None:
        super().__init__(message)
        self.progress = progress

    def __reduce__(self) -> tuple[type, tuple[str, WriteProgress]]:
        """Lets the error cross a process boundary, as it does out of a Ray worker."""
        return type(self), (str(self), self.progress)
