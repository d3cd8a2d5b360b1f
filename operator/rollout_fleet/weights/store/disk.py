"""A folder on a disk or a shared volume.

What is written here is on the disk when the call returns, so a manifest never outlasts the files that it
names. It can be read by the writer's group, and by other users only if the writer's umask allows that.
"""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rollout_fleet.runtime import randomness
from rollout_fleet.runtime.durable import sync_file, sync_folder
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.folder import Folder, Write
from rollout_fleet.weights.format.blocks import THREADS


@dataclass(frozen=True)
class DiskFolder(Folder):
    path: Path
    within: Path | None = None
    """No file outside this folder is opened, even through a link, and the folder itself is never made."""
    threads = THREADS

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "DiskFolder":
        return replace(self, path=self.path / self._plain(name))

    @property
    def parent(self) -> "DiskFolder":
        return replace(self, path=self.path.resolve().parent)

    @property
    def uri(self) -> str:
        return f"file://{self.path}"

    def check(self) -> None:
        with _explaining_denial(self.path):
            if not self._confined(self.path).exists():
                raise IncompleteWeights(f"{self} does not exist.")
        if not self.path.is_dir():
            raise BadWeights(f"{self} is a file. Name the folder that holds the checkpoint.")

    def names(self) -> list[str]:
        with _explaining_denial(self.path):
            paths = self._confined(self.path).iterdir() if self.path.is_dir() else ()
            return sorted(path.name for path in paths)

    def find(self, name: str) -> int | None:
        with _explaining_denial(path := self._file(name)):
            return path.stat().st_size if path.is_file() else None

    def _read(self, name: str, start: int, end: int) -> bytes:
        with _explaining_denial(path := self._file(name)), path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    @contextmanager
    def create(self, name: str) -> Iterator[Write]:
        self._make(self.path)
        with self._file(name).open("wb") as file:
            _share(self.path / name, stat.S_IRGRP)
            yield file.write
            sync_file(file)
        sync_folder(self.path)

    def create_once(self, name: str, data: bytes) -> bytes | None:
        draft = f".{randomness.token_hex(16)}"
        try:
            self.write(draft, data)
            _move_if_free(self.path / draft, self._file(name))
        except FileExistsError:
            return self.read_text(name)
        finally:
            self.remove(draft)
        sync_folder(self.path)
        return None

    def remove(self, name: str) -> None:
        (self.path / self._plain(name)).unlink(missing_ok=True)

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self.path)

    def _make(self, path: Path) -> None:
        """A store that is missing is most likely not mounted, and then no replica would see its files."""
        if not path.is_dir() and path != self.within:
            self._make(path.parent)
            with suppress(FileExistsError):
                path.mkdir()
                _share(path, stat.S_IRGRP | stat.S_IXGRP)
                sync_folder(path.parent)

    def _file(self, name: str) -> Path:
        return self._confined(self.path / self._plain(name))

    def _confined(self, path: Path) -> Path:
        if self.within and not _lies_in(os.path.realpath(path), self.within):
            raise BadWeights(f"{path} leads outside the weight store {self.within}.")
        return path


def _lies_in(real: str, folder: Path) -> bool:
    """The folder's own links are followed only if need be, since a shared volume is slow to ask."""
    return real.startswith(f"{folder}/") or Path(real).is_relative_to(os.path.realpath(folder))


def _move_if_free(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)
    except OSError:
        # Some volumes have no hard links. On those, two writers at the same instant both succeed.
        if path.exists():
            raise FileExistsError(path) from None
        draft.rename(path)


def _share(path: Path, bits: int) -> None:
    """Replicas run as another user than the trainer, whose umask may shut its own group out."""
    mode = path.stat().st_mode
    if mode & bits != bits:
        path.chmod(mode | bits)


@contextmanager
def _explaining_denial(path: Path) -> Iterator[None]:
    """Adds to a PermissionError which file or folder is closed to this process, and how to open it."""
    try:
        yield
    except PermissionError as error:
        real = Path(os.path.realpath(path))
        closed = next(each for each in (real, *real.parents) if os.path.lexists(each))
        found = closed.stat()
        mode = stat.S_IMODE(found.st_mode)
        if_root = "" if found.st_uid else " and runAsNonRoot to false"
        raise PermissionError(
            f"{closed} has owner {found.st_uid}, group {found.st_gid} and mode {mode:o}, "
            f"so user {os.geteuid()} in group {os.getegid()} cannot read it. Set the fleet's "
            f"podTemplate.spec.securityContext.runAsUser to {found.st_uid}{if_root}, or have the writer run "
            f"`chmod -R g+rX` on its folder and put the pods in group {found.st_gid} (supplementalGroups)"
        ) from error
