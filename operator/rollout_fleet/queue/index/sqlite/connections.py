"""This process's SQLite connections, tracked so that a forked child neither closes nor reopens their files.

A child inherits SQLite's record of which locks it holds, but not the locks. On such a file even a new
connection takes none, so another process may delete the log that it writes to. Closing an inherited
connection may copy an outdated log into the database.
"""

import ctypes
import os
import sqlite3
from pathlib import Path

from rollout_fleet.queue.errors import QueueError

_File = tuple[int, int]
"""A device and an inode, by which SQLite too knows a file."""

_open: dict[sqlite3.Connection, _File] = {}
_inherited: set[_File] = set()


def connect(path: Path, create: bool) -> sqlite3.Connection:
    """Opens the database. Raises `QueueError` if it is absent, or was open when this process was forked."""
    if not path.exists():
        if not create:
            raise QueueError(
                f"There is no queue in {path.parent}. It was deleted or moved, or it is on another machine."
            )
    elif _identify(path) in _inherited:
        raise QueueError(
            f"The queue in {path.parent} was open when this process was forked, so SQLite cannot lock it "
            "here. Start processes with the method 'spawn', or close the queue before the fork."
        )
    address = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}"
    # SQLite does not wait for a lock. The caller does, since it knows its own deadline.
    connection = sqlite3.connect(address, timeout=0, isolation_level=None, check_same_thread=False, uri=True)
    _open[connection] = _identify(path)
    return connection


def close(connection: sqlite3.Connection) -> None:
    """Closes the connection, unless it was inherited or is closed already."""
    if connection in _open:
        connection.close()
        del _open[connection]


def _identify(path: Path) -> _File:
    status = path.stat()
    return status.st_dev, status.st_ino


def _disown_after_fork() -> None:
    for connection, file in _open.items():
        _inherited.add(file)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))  # or the interpreter's exit would close it
    _open.clear()


os.register_at_fork(after_in_child=_disown_after_fork)
