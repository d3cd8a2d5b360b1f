"""Takes the files of a version that a publisher sends through the gateway. Methods block."""

import os
import re
from pathlib import Path

from rollout_fleet.api.uris import upload_uri, uri_path
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.format.tensor_file import write_at
from rollout_fleet.weights.store.disk import DiskFolder

_FILE = re.compile(r"[0-9a-z-]{1,64}\.[a-z]{1,16}")


class Uploads:
    """A publisher begins an upload only once its last sync has ended, so only the newest one matters."""

    def __init__(self, folder: Path) -> None:
        self._root = DiskFolder(folder, within=folder)
        folder.mkdir(exist_ok=True)

    def folder(self, uri: str) -> DiskFolder:
        return self._root / uri_path(uri).name

    def versions(self) -> list[WeightVersion]:
        return sorted(WeightVersion(*map(int, name.split("-"))) for name in self._root.names())

    def begin(self, version: WeightVersion) -> None:
        for earlier in self.versions():
            if earlier <= version:
                self.folder(upload_uri(earlier)).clear()
        self.folder(upload_uri(version)).path.mkdir()
        # A trainer in this pod may be any user, and its files take the agent's group.
        self.folder(upload_uri(version)).path.chmod(0o2777)

    def write(self, version: WeightVersion, file: str, offset: int, data: bytes) -> None:
        """Raises FileNotFoundError if that upload was not begun here, or is over."""
        if not _FILE.fullmatch(file) or not 0 <= offset < 2**48:
            raise ValueError(f"No version has a file {file[:100]!r} with an offset of {offset}.")
        path = self.folder(upload_uri(version)).path / file
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            write_at(descriptor, [memoryview(data)], offset)
        finally:
            os.close(descriptor)

    def empty(self, up_to: WeightVersion) -> None:
        """The folder stays, to tell the operator that this replica is the one to copy that version from."""
        for folder in (self.folder(upload_uri(each)) for each in self.versions() if each <= up_to):
            for name in folder.names():
                folder.remove(name)
