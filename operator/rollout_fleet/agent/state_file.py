"""The file from which a restarted agent goes on, even with the operator down."""

import logging
import os
from contextlib import suppress
from pathlib import Path

import msgspec

from rollout_fleet.protocol.replica import Push, WeightUpdate
from rollout_fleet.runtime.durable import sync_file, sync_folder

log = logging.getLogger(__name__)


class Saved(msgspec.Struct, frozen=True):
    push: Push | None = None
    proven: WeightUpdate | None = None


class StateFile:
    """Its methods block. When a write fails, the file is renamed, which takes no room on the volume.

    The orders in a renamed file are void, since newer ones have come. Its proven release still counts, so
    that the replica does not go back to an older version.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._outdated = path.with_suffix(".outdated")

    def read(self) -> Saved:
        return _decode(self._path) or Saved(proven=(_decode(self._outdated) or Saved()).proven)

    def write(self, saved: Saved) -> None:
        text, draft = msgspec.json.encode(saved), self._path.with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                # Without this ext4 flushes it at the rename, in a swap's pause. Not all systems have it.
                with suppress(AttributeError, OSError):
                    os.posix_fallocate(file.fileno(), 0, len(text))
                file.write(text)
            draft.replace(self._path)
        except OSError:
            with suppress(FileNotFoundError):
                self._path.replace(self._outdated)
            raise

    def flush(self) -> None:
        """Makes the last write outlast a loss of power. That can take seconds, so no swap waits for it."""
        with suppress(OSError), self._path.open("rb") as file:  # a failed write leaves no file
            sync_file(file)
        with suppress(OSError):
            sync_folder(self._path.parent)


def _decode(path: Path) -> Saved | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Saved)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:  # as after a loss of power
        log.warning("The agent's saved state is damaged, so it waits for the operator: %s", error)
        return None
