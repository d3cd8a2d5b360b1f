"""Spreads work on a model over threads. numpy, xxhash and zstd release the GIL, so all cores take part."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from rollout_fleet.runtime import threads

T = TypeVar("T")
R = TypeVar("R")

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
THREADS = min(32, _CORES)
"""How many threads to use for work that keeps a core busy."""
NETWORK_THREADS = max(THREADS, 8)
"""How many threads to use for work that mostly waits for a network."""


def in_parallel(work: Callable[[T], R], items: Iterable[T], max_threads: int) -> list[R]:
    """Returns `work(item)` for each item, in order. After an error no further item is begun.

    The caller is one of the threads, and each takes its own next item. A future for each item would wake the
    caller every time, and that takes the GIL from those at work.
    """
    waiting = deque(enumerate(items))
    results: dict[int, R] = {}

    def work_through() -> None:
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = work(item)
        finally:
            waiting.clear()

    with threads.pool(max_threads, "weights") as pool:
        others = [pool.submit(work_through) for _ in range(min(max_threads, len(waiting)) - 1)]
        work_through()
        for other in others:
            other.result()
    return [results[index] for index in range(len(results))]


def merged(parts: Iterable[Mapping[str, T]]) -> dict[str, T]:
    """Returns as one dict the results that several threads or ranks found."""
    return {name: value for part in parts for name, value in part.items()}
