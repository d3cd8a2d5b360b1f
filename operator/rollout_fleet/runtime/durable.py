"""Writes that survive a power loss. A file's data and its name in the folder each need their own fsync."""

import errno
import os
from pathlib import Path
from typing import BinaryIO

from rollout_fleet.runtime import randomness


def write_durably(path: Path, data: bytes) -> None:
    """Replaces the file at `path`. After a crash it holds all of `data`, or else what it held before."""
    draft = path.with_name(f".{randomness.token_hex(16)}")
    try:
        with draft.open("wb") as file:
            file.write(data)
            sync_file(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_file(file: BinaryIO) -> None:
    """Puts an open file's data on the disk. The name of a new file is durable only after `sync_folder`."""
    file.flush()
    os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Puts on the disk every name that was made, renamed or removed in the folder."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # SMB and some FUSE volumes cannot sync a folder. Their server has the name once the call returns.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
