"""Waiting for a condition, with a deadline."""

import asyncio
import inspect
import time


def eventually(probe, timeout=60, interval=0.1):
    """Returns the first true result of `probe`."""
    deadline = time.monotonic() + timeout
    while not (result := probe()):
        assert time.monotonic() < deadline, f"Still {result!r} after {timeout} s: {_source(probe)}"
        time.sleep(interval)
    return result


async def soon(probe, timeout=10, interval=0.005):
    """As `eventually`, for a plain or an async probe."""
    deadline = time.monotonic() + timeout
    while True:
        result = probe()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert time.monotonic() < deadline, f"Still {result!r} after {timeout} s: {_source(probe)}"
        await asyncio.sleep(interval)


def _source(probe):
    return inspect.getsource(probe).strip() if inspect.isfunction(probe) else repr(probe)
