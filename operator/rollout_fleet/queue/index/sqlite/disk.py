"""What the index needs from its disk: a local file system, writes that last, and room when it is full."""

import contextlib
import os
import threading
from pathlib import Path

import psutil

from rollout_fleet.queue.errors import QueueError, as_write_error
from rollout_fleet.runtime import randomness
from rollout_fleet.runtime.durable import sync_file

_NETWORK_FILE_SYSTEMS = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs", "9p", "ceph", "glusterfs", "lustre"}
    | {"gpfs", "beegfs", "wekafs", "panfs", "pvfs2", "gfs2", "ocfs2", "virtiofs", "fuse"}
)
"""`fuse` stands for sshfs, gcsfuse, s3fs, JuiceFS and the like, whose type is `fuse` or `fuse.NAME`."""
_LOCAL_FUSE = frozenset({"fuse.fuse-overlayfs", "fuse.fuse2fs"})

_MIN_SPARE_BYTES = 2**20
_BYTES_PER_READ = 512
"""The index grows by less than this with each batch that is read, and a batch may be a single row."""
_MAX_SPARE_READS = 16_384
_BLOCK_BYTES = 2**17


def check_local(folder: Path) -> None:
    """Refuses a folder on a network file system, where SQLite's locks and shared memory do not hold."""
    mounts = [each for each in psutil.disk_partitions(all=True) if folder.is_relative_to(each.mountpoint)]
    # Of two mounts at one path, the later hides the earlier.
    mount = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    if mount and _is_remote(mount.fstype):
        raise QueueError(
            f"{folder} is on a network file system ({mount.fstype}, mounted at {mount.mountpoint}), where "
            "the queue's index can be corrupted. Choose a folder on a local disk. Other machines can reach "
            "it through shared_queue()."
        )


def _is_remote(file_system: str) -> bool:
    family = file_system.partition(".")[0]
    return family in _NETWORK_FILE_SYSTEMS and file_system not in _LOCAL_FUSE


class GroupCommit:
    """Puts committed transactions on the disk, by syncing SQLite's write-ahead log.

    SQLite's own `synchronous = FULL` would wait for the disk once for each transaction, with the index
    locked. Here the lock is free by then, and one sync serves all who committed before it began.
    """

    def __init__(self, log: Path) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._begun = 0
        self._finished = 0

    def sync(self) -> None:
        """Returns once a sync that began after this call has finished, whichever thread made it."""
        needed = self._begun + 1
        with self._lock:
            if self._finished < needed:
                self._begun += 1
                # Without a log, the last connection has closed, and SQLite has synced the database itself.
                with contextlib.suppress(FileNotFoundError), self._log.open("rb") as log:
                    sync_file(log)
                self._finished = self._begun


class SpareSpace:
    """A file that holds disk space for the index, since even reading and clearing a queue write to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def keep(self, index_bytes: int, rows: int) -> None:
        """Grows to hold the index twice: once to copy its log into it, and once to log its clearing."""
        needed = _MIN_SPARE_BYTES + 2 * index_bytes + _BYTES_PER_READ * min(rows, _MAX_SPARE_READS)
        lacking = needed - self._size()
        if lacking <= 0:
            return
        # Zeros would take no room on a disk that compresses.
        block = randomness.source().randbytes(_BLOCK_BYTES)
        try:
            with self.path.open("ab") as file:
                for _ in range(0, lacking, _BLOCK_BYTES):
                    file.write(block)
        except OSError as error:
            raise as_write_error(error, self.path.parent) from None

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
