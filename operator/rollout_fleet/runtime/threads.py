"""Blocking work, kept off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


async def run(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Runs `work` on the event loop's executor."""
    return await asyncio.to_thread(work, *args, **kwargs)


def pool(size: int, name: str) -> Executor:
    """Returns an executor of its own, for work that must not wait behind other work."""
    return ThreadPoolExecutor(size, name)


def start(work: Callable[[], object], name: str, *, daemon: bool) -> threading.Thread:
    """Runs `work` on a new thread, which shares the caller's clock and randomness."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], name=name, daemon=daemon)
    thread.start()
    return thread
