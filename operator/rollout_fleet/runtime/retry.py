"""Trying again after a failure that may pass."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from rollout_fleet.runtime import clock, randomness

T = TypeVar("T")
E = TypeVar("E", bound=Exception)


async def retry(
    attempt: Callable[[], Awaitable[T]],
    *,
    on: type[E] | tuple[type[E], ...],
    within: float,
    pause: float,
    when: Callable[[E], bool] = lambda _: True,
) -> T:
    """Returns the result of the first attempt that succeeds, with `pause` seconds between attempts.

    Only an error of type `on` that satisfies `when` is retried. Once `within` seconds have passed, the next
    error is raised as it is. An attempt is never interrupted.
    """
    deadline = clock.monotonic() + within
    while True:
        try:
            return await attempt()
        except on as error:
            if not when(error) or clock.monotonic() >= deadline:
                raise
        await asyncio.sleep(pause)


def backoff(first: float, longest: float) -> Iterator[float]:
    """Yields pauses that double from `first` to `longest`, for a loop with its own rule for giving up.

    Each is up to half shorter or longer, so that callers who failed together do not come back together.
    """
    pause = first
    while True:
        yield pause * randomness.source().uniform(0.5, 1.5)
        pause = min(2 * pause, longest)
