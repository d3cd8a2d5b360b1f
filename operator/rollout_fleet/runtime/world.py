"""The clock, the network, the threads and the randomness of one part, replaceable together.

Each lives in a context variable, which tasks, threads and request handlers inherit from whoever started
them. So several parts can share a process and an event loop, each in a world of its own.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from random import Random
from typing import TypeVar

from rollout_fleet.runtime import clock, network, randomness, threads
from rollout_fleet.runtime.clock import Clock
from rollout_fleet.runtime.network import Network
from rollout_fleet.runtime.threads import Threads

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """Everything through which a part meets the outside. A field that is left out stays as it is now."""

    clock: Clock = field(default_factory=clock.current.get)
    network: Network = field(default_factory=network.current.get)
    threads: Threads = field(default_factory=threads.current.get)
    randomness: Random = field(default_factory=randomness.current.get)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Puts the block in this world. What the block starts stays in it afterwards."""
        with ExitStack() as stack:
            _set(stack, clock.current, self.clock)
            _set(stack, network.current, self.network)
            _set(stack, threads.current, self.threads)
            _set(stack, randomness.current, self.randomness)
            yield


def _set(stack: ExitStack, variable: ContextVar[T], value: T) -> None:
    stack.callback(variable.reset, variable.set(value))
