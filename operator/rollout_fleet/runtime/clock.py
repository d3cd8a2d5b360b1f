"""The time, as the current world's clock tells it.

Awaited waits such as `asyncio.sleep` follow the event loop, so a virtual clock comes with a loop of its own.
"""

import time as system_time
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Protocol


class Clock(Protocol):
    """A source of time. The `time` module is the real one."""

    def monotonic(self) -> float: ...

    def time(self) -> float: ...

    def thread_time(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


current: ContextVar[Clock] = ContextVar("clock", default=system_time)


def monotonic() -> float:
    """Returns seconds that never go back, for measuring how long something takes."""
    return current.get().monotonic()


def time() -> float:
    """Returns the Unix time, which other machines understand but which may jump."""
    return current.get().time()


def cpu_time() -> float:
    """Returns the seconds for which the calling thread has run, for measuring what some work costs."""
    return current.get().thread_time()


def now() -> datetime:
    """Returns the Unix time as a date in UTC."""
    return datetime.fromtimestamp(time(), UTC)


def sleep(seconds: float) -> None:
    """Blocks the calling thread."""
    current.get().sleep(seconds)
