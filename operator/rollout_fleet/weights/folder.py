"""A folder of files that someone else wrote, and whose names are not to be trusted."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

from rollout_fleet.weights.errors import BadWeights, IncompleteWeights

MAX_SMALL_BYTES = 100 * 2**20
"""For files that are read whole: an index, a manifest, a tokenizer."""


@dataclass(frozen=True)
class Folder:
    path: Path
    within: Path | None = None
    """No file outside this one is opened, even through a link."""

    def check(self) -> None:
        if not self._confined(self.path).exists():
            raise IncompleteWeights(f"{self.path} does not exist.")
        if not self.path.is_dir():
            raise BadWeights(f"{self.path} is a file. Name the folder that holds the checkpoint.")

    def has(self, name: str) -> bool:
        return (self.path / self._plain(name)).exists()

    def file(self, name: str) -> Path:
        path = self._confined(self.path / self._plain(name))
        if not path.is_file():
            raise IncompleteWeights(f"{path} is missing.")
        return path

    def read(self, name: str) -> bytes:
        path = self.file(name)
        if path.stat().st_size > MAX_SMALL_BYTES:
            raise BadWeights(f"{path} is larger than {MAX_SMALL_BYTES // 2**20} MiB.")
        return path.read_bytes()

    def read_text(self, name: str) -> bytes:
        """As plain UTF-8, however an editor saved it."""
        text = self.read(name)
        if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return text.decode("utf-16", errors="replace").encode()
        return text.removeprefix(codecs.BOM_UTF8)

    def _plain(self, name: str) -> str:
        if "/" in name or "\0" in name or name in ("", ".", "..") or len(name.encode()) > 255:
            raise BadWeights(
                f"{self.path} lists the file {name[:255]!r}, which is not a name inside that folder."
            )
        return name

    def _confined(self, path: Path) -> Path:
        if self.within and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(self.within)):
            raise BadWeights(f"{path} leads outside the weight store {self.within}.")
        return path
