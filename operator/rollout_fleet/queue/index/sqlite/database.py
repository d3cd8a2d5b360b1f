"""Opens an index, and runs transactions on it. Any number of processes on one machine may have it open."""

import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollout_fleet.queue.errors import IndexBusy, IndexFull, QueueError
from rollout_fleet.queue.index.sqlite import connections
from rollout_fleet.queue.index.sqlite.disk import SpareSpace
from rollout_fleet.queue.index.sqlite.schema import APPLICATION_ID, FORMAT, UPGRADES

Operation = TypeVar("Operation", bound=Callable[..., object])

LIST = "(SELECT value FROM json_each(?))"
"""Stands in a statement for an argument that is a list, as in `seq IN {LIST}`."""

UNSYNCED: set[Callable[..., object]] = set()
"""The operations that are marked `unsynced`."""

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)
_PRIMARY_CODE = 0xFF
"""Masks the detail out of an extended result code."""


def unsynced(operation: Operation) -> Operation:
    """Marks an operation that need not wait for the disk, since a power loss that undoes it loses nothing."""
    UNSYNCED.add(operation)
    return operation


class QueueIndex:
    """A connection to a queue's index, for one thread at a time."""

    def __init__(self, path: Path, create: bool, spare: SpareSpace) -> None:
        self.path = path
        self._spare = spare
        with self._translating_errors():
            self._db = connections.connect(path, create)
            weakref.finalize(self, connections.close, self._db).atexit = False
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Holds the write lock for the block, and commits unless it raises. It never waits for the lock."""
        with self._translating_errors(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self.value("SELECT is_deleted FROM queue"):
                raise QueueError(f"The queue in {self.path.parent} was deleted.")
            yield

    def execute(self, statement: str, *arguments: object) -> sqlite3.Cursor:
        """Runs the statement. An argument that is a list is passed as JSON."""
        plain = [msgspec.json.encode(each).decode() if isinstance(each, list) else each for each in arguments]
        return self._db.execute(statement, plain)

    def execute_many(self, statement: str, arguments: Iterable[Sequence[object]]) -> None:
        self._db.executemany(statement, arguments)

    def column(self, statement: str, *arguments: object) -> list[Any]:
        """Returns the first column of the statement's result."""
        return [row[0] for row in self.execute(statement, *arguments)]

    def value(self, statement: str, *arguments: object) -> Any:
        """Returns the first value of the statement's result, or None if that is empty."""
        return next(iter(self.column(statement, *arguments)), None)

    def changes(self) -> int:
        """Returns the change counter, which callers watch while they wait for rows or for room."""
        with self._translating_errors():
            return int(self.value("SELECT changes FROM queue"))

    def note_change(self) -> None:
        """Moves the change counter, which wakes the callers that wait."""
        self.execute("UPDATE queue SET changes = changes + 1")

    def keep_spare_space(self) -> None:
        """Grows the spare space with the index, or raises, so no write takes the room that reading needs."""
        size = self.value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        rows = int(self.value("SELECT total(rows) FROM partitions"))
        self._spare.keep(size, rows)

    def checkpoint(self) -> None:
        """Tries to copy the log into the database, so that the next transaction can reuse the log's room."""
        with suppress(sqlite3.OperationalError):
            self.value("PRAGMA wal_checkpoint(RESTART)")

    def close(self) -> None:
        connections.close(self._db)

    def _prepare(self) -> None:
        stored_format = self._read_format()
        self.value("PRAGMA journal_mode = WAL")
        self.execute("PRAGMA synchronous = NORMAL")  # `GroupCommit` syncs the log
        # A checkpoint waits for the disk, behind the values on their way there, so it is made seldom.
        self.value("PRAGMA wal_autocheckpoint = 8000")
        self.value("PRAGMA journal_size_limit = 40000000")
        self.execute("PRAGMA cache_size = -16000")
        self.execute(
            "PRAGMA recursive_triggers = ON"
        )  # or REPLACE would not fire those of the rows it deletes
        if stored_format < FORMAT:
            self._upgrade()

    def _upgrade(self) -> None:
        """Brings the index to the present format. A new one has the format 0."""
        with self._db:
            self.execute("BEGIN IMMEDIATE")
            # Another process may have upgraded it meanwhile, so the format is read again under the lock.
            for statements in UPGRADES[self._read_format() :]:
                for statement in statements:
                    self.execute(statement)
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {FORMAT}")
        with suppress(QueueError):  # the next write is refused instead
            self.keep_spare_space()

    def _read_format(self) -> int:
        """Returns the file's format, or raises if this release must not touch the file."""
        ((owner, stored_format, tables),) = self.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (tables or stored_format):
            raise QueueError(f"{self.path} is another program's database. Choose another folder.")
        if stored_format > FORMAT:
            raise QueueError(f"{self.path} has format {stored_format}, which needs a newer Rollout Fleet.")
        return int(stored_format)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)
            message = f"The index {self.path} cannot be used: {error}."
            if code in _NO_ROOM:
                raise IndexFull(message) from error
            if code & _PRIMARY_CODE == sqlite3.SQLITE_BUSY:
                raise IndexBusy(message) from error
            raise QueueError(message) from error
