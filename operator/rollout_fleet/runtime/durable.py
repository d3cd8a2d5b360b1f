"""Writes that no reader sees half done, and writes that also survive a loss of power."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rollout_fleet.runtime import randomness


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """Yields an unused, hidden name beside `path`. Whatever still has that name afterwards is removed."""
    draft = path.with_name(f".{randomness.token_hex(16)}")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """Replaces the file at `path` in one step, without waiting for the disk."""
    with draft_of(path) as draft:
        with draft.open("wb") as file:
            # Unless its blocks are allocated, ext4 flushes a file when it is renamed. macOS lacks this call.
            with suppress(AttributeError, OSError):
                os.posix_fallocate(file.fileno(), 0, len(data))
            file.write(data)
        draft.replace(path)


def write_durably(path: Path, data: bytes) -> None:
    """Replaces the file at `path`. After a loss of power it holds all of `data`, or what it held before."""
    with draft_of(path) as draft:
        with draft.open("wb") as file:
            file.write(data)
            sync_file(file)
        draft.replace(path)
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
