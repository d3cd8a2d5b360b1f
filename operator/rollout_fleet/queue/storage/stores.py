"""The stores for a queue's values. Each keeps named chunks of bytes, which never change once written."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from rollout_fleet.queue.errors import as_write_error
from rollout_fleet.queue.storage.arrays import Buffer
from rollout_fleet.runtime import threads
from rollout_fleet.runtime.durable import sync_file, sync_folder

T = TypeVar("T")

MAX_CALL_BYTES = 32 * 2**20
MAX_CALL_CHUNKS = 1000
_DISK_THREADS = 8


class Span(NamedTuple):
    """A range of bytes in one chunk."""

    chunk: str
    start: int
    size: int


class Store(Protocol):
    """Keeps chunks. A call has at most `MAX_CALL_CHUNKS` items and, if it has several, `MAX_CALL_BYTES`."""

    kind: str
    """The store's name in the index and in errors."""
    chunk_bytes: int
    """The size of chunk that suits the store. A single value may be larger."""

    def write(self, chunks: Mapping[str, Buffer]) -> None:
        """Returns once the chunks are stored."""

    def read(self, spans: Sequence[Span]) -> Sequence[Buffer | None]:
        """Returns each span's bytes, or None if its chunk is gone for good. Raises if a fault may pass."""

    def delete(self, chunks: Sequence[str]) -> None:
        """Deletes those of the chunks that exist."""


class FolderStore:
    """The store that keeps each chunk as a file."""

    kind = "folder"
    chunk_bytes = 4 * 2**20

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def write(self, chunks: Mapping[str, Buffer]) -> None:
        """Returns once the files and their names are on the disk."""
        try:
            for name in chunks:  # made first, so that the folder's sync need not wait for the values
                (self._folder / name).touch()
            writes = [partial(self._write, name, data) for name, data in chunks.items()]
            _call_in_parallel([*writes, partial(sync_folder, self._folder)])
        except OSError as error:
            raise as_write_error(error, self._folder.parent) from None

    def read(self, spans: Sequence[Span]) -> list[Buffer | None]:
        return [self._read(span) for span in spans]

    def delete(self, chunks: Sequence[str]) -> None:
        for name in chunks:
            (self._folder / name).unlink(missing_ok=True)

    def _write(self, name: str, data: Buffer) -> None:
        with (self._folder / name).open("r+b") as file:
            file.write(data)
            sync_file(file)

    def _read(self, span: Span) -> bytearray | None:
        data = bytearray(span.size)
        try:
            with (self._folder / span.chunk).open("rb") as file:
                file.seek(span.start)
                del data[file.readinto(data) :]
        except FileNotFoundError:
            return None
        return data


def _call_in_parallel(calls: Sequence[Callable[[], None]]) -> None:
    """Makes the calls on several threads, since each mostly waits for a disk that serves many at once.

    These are plain threads, since an executor takes no work while the interpreter exits.
    """
    errors: list[OSError] = []

    def call_every_nth(first: int) -> None:
        try:
            for call in calls[first::_DISK_THREADS]:
                call()
        except OSError as error:
            errors.append(error)

    others = [
        threads.start(partial(call_every_nth, first), "rollout-fleet-disk", daemon=False)
        for first in range(1, min(len(calls), _DISK_THREADS))
    ]
    call_every_nth(0)
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]


def split_into_calls(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Splits the items into lists that one call of a store may have."""
    call: list[T] = []
    total = 0
    for item in items:
        if call and (len(call) == MAX_CALL_CHUNKS or total + size_of(item) > MAX_CALL_BYTES):
            yield call
            call, total = [], 0
        call.append(item)
        total += size_of(item)
    if call:
        yield call
