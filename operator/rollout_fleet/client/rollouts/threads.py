"""Runs a user's blocking code on threads that the stream can walk away from.

Python joins the threads of a `ThreadPoolExecutor` at exit, and a call that hangs there keeps its place in the
pool. A reward or a prompt source that never returns must hold up neither the next call nor the exit.
"""

import asyncio
import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class _Worker(threading.Thread):
    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self.start()

    def run(self) -> None:
        while item := self.calls.get():
            call, result = item
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(call())
                except (SystemExit, StopIteration) as error:  # these would end the event loop, or hang it
                    result.set_exception(_as_runtime_error(error))
                except BaseException as error:
                    result.set_exception(error)

    def interrupt(self) -> None:
        """Raises SystemExit in the thread at its next line of Python, so that an endless loop ends."""
        if self.is_alive():
            thread, error = ctypes.c_ulong(self.ident or 0), ctypes.py_object(SystemExit)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, error)


class DaemonThreads:
    """A pool with a thread for each call under way. Calls made one after another share one thread."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[_Worker] = []
        self._is_closed = False

    async def run(self, call: Callable[[], T], interrupt_after: float | None = None) -> T:
        """Returns the call's result. If this is cancelled, the call's thread leaves the pool.

        A call that was left like that is interrupted once it has run for `interrupt_after` seconds.
        """
        loop = asyncio.get_running_loop()
        worker, began = self._idle.pop() if self._idle else _Worker(self._name), loop.time()
        result: Future[T] = Future()
        worker.calls.put((call, result))
        try:
            return await asyncio.wrap_future(result)
        finally:
            if result.done() and not self._is_closed:
                self._idle.append(worker)
            else:
                worker.calls.put(None)
                if interrupt_after is not None and not result.done():
                    loop.call_at(began + interrupt_after, worker.interrupt)

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().calls.put(None)


def _as_runtime_error(error: BaseException) -> RuntimeError:
    wrapped = RuntimeError(f"A reward, keep or prompt source raised {error!r}.")
    wrapped.__cause__ = error
    return wrapped
