"""Waiting for a condition, with a deadline."""

import asyncio
import inspect

from rollout_fleet.runtime import clock


def eventually(probe, timeout=60, interval=0.1):
    """Calls `probe` until its result is true, and returns that."""
    deadline = clock.monotonic() + timeout
    while not (result := probe()):
        assert clock.monotonic() < deadline, f"Still {result!r} after {timeout} s: {_source(probe)}"
        clock.sleep(interval)
    return result


async def soon(probe, timeout=10, interval=0.005):
    """Does what `eventually` does without blocking the event loop. `probe` may be async."""
    deadline = clock.monotonic() + timeout
    while True:
        result = probe()
        if result := (await result if inspect.isawaitable(result) else result):
            return result
        assert clock.monotonic() < deadline, f"Still {result!r} after {timeout} s: {_source(probe)}"
        await asyncio.sleep(interval)


def _source(probe):
    return inspect.getsource(probe).strip() if inspect.isfunction(probe) else repr(probe)
