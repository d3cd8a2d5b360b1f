"""Opens a ledger, and runs transactions on it. Any number of processes on one machine may have it open."""

import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from rollout_fleet.queue.errors import LedgerBusy, LedgerFull, QueueError
from rollout_fleet.queue.index.sqlite import connections
from rollout_fleet.queue.index.sqlite.disk import SpareSpace
from rollout_fleet.queue.index.sqlite.schema import APPLICATION_ID, FORMAT, UPGRADES
from rollout_fleet.runtime import clock

Operation = TypeVar("Operation", bound=Callable[..., object])

EACH = "(SELECT value FROM json_each(?))"
"""Stands in a statement for a list among its arguments."""

UNSYNCED: set[Callable[..., object]] = set()

_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE, sqlite3.SQLITE_IOERR_WRITE)


def unsynced(operation: Operation) -> Operation:
    """Marks an operation that need not wait for the disk, since a power loss that undoes it loses nothing."""
    UNSYNCED.add(operation)
    return operation


class QueueIndex:
    """For one thread at a time."""

    def __init__(self, path: Path, create: bool, spare: SpareSpace) -> None:
        self.path, self._spare = path, spare
        with self._explaining():
            self._db = connections.connect(path, create)
            weakref.finalize(self, connections.close, self._db).atexit = False
            try:
                self._prepare()
            except BaseException:
                self.close()
                raise

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._explaining(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            if self.value("SELECT is_deleted FROM queue"):
                raise QueueError(f"The queue in {self.path.parent} was deleted.")
            yield

    def run(self, statement: str, *arguments: object) -> sqlite3.Cursor:
        plain = [msgspec.json.encode(each).decode() if isinstance(each, list) else each for each in arguments]
        return self._db.execute(statement, plain)

    def run_many(self, statement: str, arguments: Iterable[Sequence[object]]) -> None:
        self._db.executemany(statement, arguments)

    def column(self, statement: str, *arguments: object) -> list[Any]:
        return [row[0] for row in self.run(statement, *arguments)]

    def value(self, statement: str, *arguments: object) -> Any:
        """None if there is no row."""
        return next(iter(self.column(statement, *arguments)), None)

    @staticmethod
    def now() -> float:
        """The wall clock, since deadlines must outlast a process."""
        return clock.time()

    def changes(self) -> int:
        with self._explaining():
            return int(self.value("SELECT changes FROM queue"))

    def note_change(self) -> None:
        """Wakes those who wait for rows or for room."""
        self.run("UPDATE queue SET changes = changes + 1")

    def keep_spare_space(self) -> None:
        """Raises if the disk is too full for that, so that no write takes the room that reading needs."""
        size = self.value("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")
        self._spare.keep(size, int(self.value("SELECT total(rows) FROM partitions")))

    def checkpoint(self) -> None:
        """Tries to copy the log into the database, so that the next transaction can reuse the log's room."""
        with suppress(sqlite3.OperationalError):
            self.value("PRAGMA wal_checkpoint(RESTART)")

    def close(self) -> None:
        connections.close(self._db)

    def _prepare(self) -> None:
        stamp = self._check_format()
        self.value("PRAGMA journal_mode = WAL")
        self.run("PRAGMA synchronous = NORMAL")  # `GroupCommit` syncs the log
        # A checkpoint waits for the disk, behind the values on their way there, so it is made seldom.
        self.value("PRAGMA wal_autocheckpoint = 8000")
        self.value("PRAGMA journal_size_limit = 40000000")
        self.run("PRAGMA cache_size = -16000")
        self.run("PRAGMA recursive_triggers = ON")  # or REPLACE would not fire those of the rows it deletes
        if stamp < FORMAT:
            self._upgrade()

    def _upgrade(self) -> None:
        """A new ledger has the format 0. Another process may have been quicker."""
        with self._db:
            self.run("BEGIN IMMEDIATE")
            for statements in UPGRADES[self._check_format() :]:
                for statement in statements:
                    self.run(statement)
            self.run(f"PRAGMA application_id = {APPLICATION_ID}")
            self.run(f"PRAGMA user_version = {FORMAT}")
        with suppress(QueueError):  # the next write is refused instead
            self.keep_spare_space()

    def _check_format(self) -> int:
        ((owner, stamp, tables),) = self.run(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (tables or stamp):
            raise QueueError(f"{self.path} is another program's database. Choose another folder.")
        if stamp > FORMAT:
            raise QueueError(f"{self.path} has format {stamp}, which needs a newer Rollout Fleet.")
        return int(stamp)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0)
            kind = LedgerBusy if code & 0xFF == sqlite3.SQLITE_BUSY else QueueError
            raise (LedgerFull if code in _NO_ROOM else kind)(
                f"The ledger {self.path} cannot be used: {error}."
            ) from error
