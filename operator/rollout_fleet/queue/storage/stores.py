"""Where values lie. A store keeps named chunks of bytes, which are written once and never changed."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from rollout_fleet.queue.index.sqlite import disk
from rollout_fleet.queue.storage.arrays import Buffer
from rollout_fleet.runtime.durable import sync_file, sync_folder

T = TypeVar("T")

CALL_BYTES = 32 * 2**20
CALL_CHUNKS = 1000
_DISK_THREADS = 8


class Span(NamedTuple):
    chunk: str
    start: int
    size: int


class Store(Protocol):
    """A call has at most `CALL_CHUNKS` items and, unless it has only one, `CALL_BYTES`."""

    kind: str
    chunk_bytes: int

    def write(self, chunks: Mapping[str, Buffer]) -> None: ...

    def read(self, spans: Sequence[Span]) -> Sequence[Buffer | None]:
        """None for a chunk that is gone for good. A fault that may pass is raised."""

    def delete(self, chunks: Sequence[str]) -> None: ...


class FolderStore:
    """A file for each chunk."""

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
            _side_by_side([*writes, partial(sync_folder, self._folder)])
        except OSError as error:
            raise disk.refuse_write(self._folder.parent) if disk.is_full(error) else error from None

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


def _side_by_side(calls: Sequence[Callable[[], None]]) -> None:
    """A sync mostly waits for the disk, which serves several such calls at once.

    These are plain threads, since an executor takes no work while the interpreter exits.
    """
    errors: list[OSError] = []

    def do_share(first: int) -> None:
        try:
            for call in calls[first::_DISK_THREADS]:
                call()
        except OSError as error:
            errors.append(error)

    others = [
        threading.Thread(target=do_share, args=[each]) for each in range(1, min(len(calls), _DISK_THREADS))
    ]
    for thread in others:
        thread.start()
    do_share(0)
    for thread in others:
        thread.join()
    if errors:
        raise errors[0]


def in_calls(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Splits the items into lists that one call of a store may have."""
    call: list[T] = []
    total = 0
    for item in items:
        if call and (len(call) == CALL_CHUNKS or total + size_of(item) > CALL_BYTES):
            yield call
            call, total = [], 0
        call.append(item)
        total += size_of(item)
    if call:
        yield call
