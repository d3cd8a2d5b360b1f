"""Holds the files of the versions that a publisher sends through the gateway, when the fleet has no store."""

import os
import re
from pathlib import Path

from rollout_fleet.api.uris import upload_uri, uri_path
from rollout_fleet.api.version import WeightVersion
from rollout_fleet.weights.format.tensor_file import write_at
from rollout_fleet.weights.store.disk import DiskFolder

_FILE = re.compile(r"[0-9a-z-]{1,64}\.[a-z]{1,16}")


class Uploads:
    """A folder with one folder for each uploaded version. Its methods block."""

    def __init__(self, folder: Path) -> None:
        self._root = DiskFolder(folder, within=folder)
        folder.mkdir(exist_ok=True)

    def folder(self, uri: str) -> DiskFolder:
        """Returns the folder that an `upload://` URI names."""
        return self._root / uri_path(uri).name

    def versions(self) -> list[WeightVersion]:
        return sorted(WeightVersion(*map(int, name.split("-"))) for name in self._root.names())

    def begin(self, version: WeightVersion) -> None:
        """Makes an empty folder for a version, and removes the uploads before it.

        A publisher begins an upload only once its last sync has ended, so those are no longer needed.
        """
        for folder in self._folders_up_to(version):
            folder.clear()
        path = self.folder(upload_uri(version)).path
        path.mkdir()
        # A trainer in this pod may be any user, and its files must take the agent's group.
        path.chmod(0o2777)

    def write(self, version: WeightVersion, file: str, offset: int, data: bytes) -> None:
        """Writes a part of a file. Raises FileNotFoundError if that upload was not begun here, or is over."""
        if not _FILE.fullmatch(file) or not 0 <= offset < 2**48:
            raise ValueError(f"No version has a file {file[:100]!r} with an offset of {offset}.")
        path = self.folder(upload_uri(version)).path / file
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            write_at(descriptor, [memoryview(data)], offset)
        finally:
            os.close(descriptor)

    def empty(self, up_to: WeightVersion) -> None:
        """Removes the files of the uploads up to a version that has been proven.

        Their folders stay, since they tell the operator which replica the others are to copy from.
        """
        for folder in self._folders_up_to(up_to):
            for name in folder.names():
                folder.remove(name)

    def _folders_up_to(self, last: WeightVersion) -> list[DiskFolder]:
        return [self.folder(upload_uri(version)) for version in self.versions() if version <= last]
