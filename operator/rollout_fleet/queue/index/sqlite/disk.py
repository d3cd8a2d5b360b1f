"""What the ledger needs from its disk: a local file system, writes that last, and room when it is full."""

import contextlib
import errno
import os
import threading
from pathlib import Path

import psutil

from rollout_fleet.queue.errors import DiskFull, QueueError
from rollout_fleet.runtime.durable import sync_file

_NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs", "9p", "ceph", "glusterfs", "lustre"}
    | {"gpfs", "beegfs", "wekafs", "panfs", "pvfs2", "gfs2", "ocfs2", "virtiofs", "fuse"}
)
"""`fuse` stands for sshfs, gcsfuse, s3fs, JuiceFS and the like, whose type is `fuse` or `fuse.NAME`."""
_LOCAL_FUSE = frozenset({"fuse.fuse-overlayfs", "fuse.fuse2fs"})

_SPARE_BYTES = 2**20
_ROW_BYTES, _MOST_ROWS = 512, 16_384
"""The ledger grows by less than this with each batch read. Room is kept for so many, of one row each."""
_STEP_BYTES = 2**17


def check_local(folder: Path) -> None:
    """Refuses a folder on a network file system, where SQLite's locks and shared memory do not hold."""
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    # Of two mounts at one path, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    if mount and mount.fstype.partition(".")[0] in _NETWORK_FILE_SYSTEMS and mount.fstype not in _LOCAL_FUSE:
        raise QueueError(
            f"{folder} is on a network file system ({mount.fstype}, mounted at {mount.mountpoint}), where "
            "the queue's ledger can be corrupted. Choose a folder on a local disk. Other machines can reach "
            "it through shared_queue()."
        )


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def refuse_write(folder: Path) -> DiskFull:
    return DiskFull(
        f"The disk of {folder} is full, so nothing was written. The queue can still be read, cleared and "
        "deleted. Set max_bytes to keep it within the disk."
    )


class GroupCommit:
    """Puts committed transactions on the disk, by syncing SQLite's write-ahead log.

    SQLite's own `synchronous = FULL` would wait for the disk once for each transaction, with the ledger
    locked. Here the lock is free by then, and one sync serves all who committed before it began.
    """

    def __init__(self, log: Path) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._begun = self._finished = 0

    def sync(self) -> None:
        needed = self._begun + 1
        with self._lock:
            if self._finished < needed:
                self._begun += 1
                # Without a log, the last connection has closed, and SQLite has synced the database itself.
                with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:
                    sync_file(log)
                self._finished = self._begun


class SpareSpace:
    """A file that holds disk space for the ledger, since even reading and clearing a queue write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def keep(self, ledger_bytes: int, rows: int) -> None:
        """Grows to hold the ledger twice: once to copy its log into it, and once to log its clearing."""
        lacking = _SPARE_BYTES + 2 * ledger_bytes + _ROW_BYTES * min(rows, _MOST_ROWS) - self._size()
        if lacking <= 0:
            return
        block = os.urandom(_STEP_BYTES)  # zeros would take no room on a disk that compresses
        try:
            with self.path.open("ab") as file:
                for _ in range(0, lacking, _STEP_BYTES):
                    file.write(block)
        except OSError as error:
            raise refuse_write(self.path.parent) if is_full(error) else error from None

    def release(self, count: int) -> bool:
        """Frees that many bytes. Returns False if none were left."""
        if size := self._size():
            os.truncate(self.path, max(0, size - count))
        return bool(size)

    def _size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0
