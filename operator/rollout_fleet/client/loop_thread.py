"""An event loop on a thread of its own, so that blocking code can call the async client from anywhere."""

import asyncio
import os
import selectors
import socket
import threading
import weakref
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

from rollout_fleet.runtime import threads

T = TypeVar("T")


class _Loop(asyncio.SelectorEventLoop):
    """An event loop that knows its connections, so that a forked child can let go of them."""

    def __init__(self) -> None:
        self._poller = selectors.DefaultSelector()
        self._connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()
        super().__init__(self._poller)

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        self._connections.add(sock)
        await super().sock_connect(sock, address)

    def disown(self) -> None:
        """Cuts a forked child off from this loop, which is its parent's.

        The two share the selector, so a child that tidied up a connection would deafen the parent to it.
        And while the child holds a socket, the parent cannot end a request by closing that socket. The
        descriptors are replaced rather than closed, since the inherited objects still own their numbers.
        """
        shared = [each.fileno() for each in (self._poller, *self._connections) if hasattr(each, "fileno")]
        with Path(os.devnull).open() as nothing:
            for descriptor in shared:
                if descriptor >= 0:
                    os.dup2(nothing.fileno(), descriptor, inheritable=False)


class _LoopThread:
    """The event loop of this process, which starts when it is first asked for."""

    def __init__(self) -> None:
        self._starting = threading.Lock()
        self._loop: _Loop | None = None
        self._inherited: list[_Loop] = []
        """The loops of this process's ancestors, which are kept so that their tasks are never finalized."""

    def get(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = _Loop()
                threads.start(self._loop.run_forever, "rollout-fleet", daemon=True)
            return self._loop

    def reset_after_fork(self) -> None:
        """Forgets the loop, whose thread does not survive a fork. The child starts another if need be."""
        self._starting = threading.Lock()
        loop, self._loop = self._loop, None
        if loop is not None:
            self._inherited.append(loop)
            loop.disown()


_loop_thread = _LoopThread()
os.register_at_fork(after_in_child=_loop_thread.reset_after_fork)


def run_blocking(call: Coroutine[Any, Any, T]) -> T:
    """Returns the result of `call`, which runs on the blocking client's event loop."""
    return wait_on(_loop_thread.get(), call)


def wait_on(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T]) -> T:
    """Runs `call` on another thread's event loop, and blocks until it returns. Ctrl-C cancels the call."""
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
