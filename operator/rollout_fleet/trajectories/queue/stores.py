"""Where values lie. A store keeps named chunks of bytes, which are written once and never changed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from rollout_fleet.trajectories.queue.arrays import Buffer

T = TypeVar("T")

CALL_BYTES = 32 * 2**20
CALL_CHUNKS = 1000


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
        for name, data in chunks.items():
            (self._folder / name).write_bytes(data)

    def read(self, spans: Sequence[Span]) -> list[Buffer | None]:
        return [self._read(span) for span in spans]

    def delete(self, chunks: Sequence[str]) -> None:
        for name in chunks:
            (self._folder / name).unlink(missing_ok=True)

    def _read(self, span: Span) -> bytearray | None:
        data = bytearray(span.size)
        try:
            with (self._folder / span.chunk).open("rb") as file:
                file.seek(span.start)
                del data[file.readinto(data) :]
        except FileNotFoundError:
            return None
        return data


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
