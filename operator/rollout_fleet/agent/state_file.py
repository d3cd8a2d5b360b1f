"""The file from which a restarted agent goes on, even with the operator down."""

import logging
from contextlib import suppress
from pathlib import Path

import msgspec

from rollout_fleet.protocol.replica import Push, WeightUpdate
from rollout_fleet.runtime.durable import sync_file, sync_folder, write_atomically

log = logging.getLogger(__name__)


class SavedState(msgspec.Struct, frozen=True):
    push: Push | None = None
    proven: WeightUpdate | None = None


class StateFile:
    """Reads and writes the saved state. Its methods block.

    When a write fails, the old file is renamed, which takes no room on a full volume. The spec in a renamed
    file is void, since a newer one may have come. Its proven update still counts, so that the replica does
    not go back to an older version.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._outdated = path.with_suffix(".outdated")

    def read(self) -> SavedState:
        if saved := _decode(self._path):
            return saved
        outdated = _decode(self._outdated)
        return SavedState(proven=outdated.proven if outdated else None)

    def write(self, saved: SavedState) -> None:
        try:
            write_atomically(self._path, msgspec.json.encode(saved))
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


def _decode(path: Path) -> SavedState | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=SavedState)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:  # as after a loss of power
        log.warning("The agent's saved state is damaged, so it waits for the operator: %s", error)
        return None
