"""An event loop on a thread of its own, so that blocking code can call the async client from anywhere."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    """Threads do not survive a fork, so each process gets its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=f"rollout-fleet-{process}", daemon=True).start()
    return loop


_starting = threading.Lock()


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    with _starting:
        loop = _loop_of(os.getpid())
    return wait_on(loop, call)


def wait_on(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T]) -> T:
    """From another thread than the loop's. Ctrl-C cancels the call."""
    if asyncio._get_running_loop() is loop:
        call.close()
        raise RuntimeError(
            "This call blocks, so an async reward, keep or episode function cannot make it. "
            "Use asyncio.to_thread, or a plain function."
        )
    future = asyncio.run_coroutine_threadsafe(call, loop)
    try:
        return future.result()
    finally:
        future.cancel()
