"""A folder of files, on a disk or in a bucket. Someone else may have written it, so names are not trusted."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager

from rollout_fleet.weights.errors import BadWeights, IncompleteWeights

MAX_SMALL_BYTES = 100 * 2**20
"""For files that are read whole: an index, a manifest, a tokenizer."""

Write = Callable[[bytes | memoryview], object]


class Destination(ABC):
    """What publishing needs of a folder. Methods block, and raise OSError if the storage fails."""

    @abstractmethod
    def create(self, name: str) -> AbstractContextManager[Write]:
        """The file is whole once the block has ended."""

    @abstractmethod
    def create_once(self, name: str, data: bytes) -> bytes | None:
        """The file appears whole or not at all. If it is there already, this returns what it holds."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """A missing file is no error."""

    def write(self, name: str, data: bytes) -> None:
        with self.create(name) as write:
            write(data)


class Folder(Destination):
    threads: int
    """How many readers it takes to read at full speed."""

    @abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @property
    @abstractmethod
    def parent(self) -> "Folder": ...

    @property
    @abstractmethod
    def uri(self) -> str: ...

    @abstractmethod
    def names(self) -> list[str]:
        """Of its files and folders, sorted. A folder that is not there has none."""

    @abstractmethod
    def find(self, name: str) -> int | None:
        """The size of a file, or None if there is none."""

    @abstractmethod
    def _read(self, name: str, start: int, end: int) -> bytes | memoryview: ...

    @abstractmethod
    def clear(self) -> None:
        """Removes the folder with all that it holds."""

    def check(self) -> None:
        if not self.names():
            raise IncompleteWeights(f"{self} does not exist.")

    def has(self, name: str) -> bool:
        return self.find(name) is not None

    def size(self, name: str) -> int:
        size = self.find(name)
        if size is None:
            raise IncompleteWeights(f"{self}/{name} is missing.")
        return size

    def read_range(self, name: str, start: int, end: int) -> bytes | memoryview:
        try:
            data = self._read(name, start, end) if start < end else b""
        except FileNotFoundError:
            raise IncompleteWeights(f"{self}/{name} is missing.") from None
        if len(data) < end - start:
            raise IncompleteWeights(f"{self}/{name} is cut short.")
        return data

    def read(self, name: str) -> bytes:
        size = self.size(name)
        if size > MAX_SMALL_BYTES:
            raise BadWeights(f"{self}/{name} is larger than {MAX_SMALL_BYTES // 2**20} MiB.")
        return bytes(self.read_range(name, 0, size))

    def read_text(self, name: str) -> bytes:
        """As plain UTF-8, however an editor saved it."""
        text = self.read(name)
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return text.decode("utf-16", errors="replace").encode()
        return text.removeprefix(codecs.BOM_UTF8)

    def _plain(self, name: str) -> str:
        if "/" in name or "\0" in name or name in ("", ".", "..") or len(name.encode(errors="replace")) > 255:
            raise BadWeights(f"{self} lists the file {name[:255]!r}, which is not a name inside that folder.")
        return name
