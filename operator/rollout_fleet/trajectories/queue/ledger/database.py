"""Opens a ledger, and runs transactions on it. Any number of processes on one machine may have it open."""

import sqlite3
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from rollout_fleet.trajectories.queue.errors import QueueError
from rollout_fleet.trajectories.queue.ledger import connections
from rollout_fleet.trajectories.queue.ledger.schema import APPLICATION_ID, FORMAT, TABLES

DEFAULT_MAX_ROWS = 1_000_000

EACH = "(SELECT value FROM json_each(?))"
"""Stands in a statement for a list among its arguments."""


class Ledger:
    """For one thread at a time."""

    def __init__(self, path: Path, create: bool) -> None:
        self.path = path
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
        return time.time()

    def changes(self) -> int:
        with self._explaining():
            return int(self.value("SELECT changes FROM queue"))

    def note_change(self) -> None:
        """Wakes those who wait for rows or for room."""
        self.run("UPDATE queue SET changes = changes + 1")

    def close(self) -> None:
        connections.close(self._db)

    def _prepare(self) -> None:
        self._check_format()
        deadline = time.monotonic() + connections.BUSY_SECONDS
        while True:
            try:
                self.value("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # SQLite does not wait for this lock by itself
                if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self.run("PRAGMA synchronous = NORMAL")
        # A checkpoint waits for the disk, behind the values on their way there, so it is made seldom.
        self.value("PRAGMA wal_autocheckpoint = 8000")
        self.value("PRAGMA journal_size_limit = 40000000")
        self.run("PRAGMA cache_size = -16000")
        with self._db:
            self.run("BEGIN IMMEDIATE")
            if not self.value("PRAGMA user_version"):
                for statement in TABLES.split(";"):
                    self.run(statement)
                self.run("INSERT INTO queue VALUES (NULL, ?, NULL, NULL, 0, 0)", DEFAULT_MAX_ROWS)
                self.run(f"PRAGMA application_id = {APPLICATION_ID}")
                self.run(f"PRAGMA user_version = {FORMAT}")

    def _check_format(self) -> None:
        ((owner, stamp, tables),) = self.run(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if owner != APPLICATION_ID and (tables or stamp):
            raise QueueError(f"{self.path} is another program's database. Choose another folder.")
        if stamp > FORMAT:
            raise QueueError(f"{self.path} has format {stamp}, which needs a newer Rollout Fleet.")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise QueueError(f"The ledger {self.path} cannot be used: {error}.") from error
