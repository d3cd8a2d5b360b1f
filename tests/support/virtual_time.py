"""A clock and an event loop on which waiting takes no real time, for tests marked `virtual_time`.

The clock stands still while any thread runs code or waits for a core or the disk, so a loaded machine cannot
make a timeout fire. When nothing is left to do, the clock skips to the next timer. While a working thread is
blocked, the clock runs at its real speed, since the thread may be waiting for a timer or for real time.

It knows the threads of `runtime.threads` and of `asyncio.to_thread`. One from `threads.start` counts as
working for as long as it lives, except in `clock.sleep`. A test that waits for any other thread, or for
another process, must run on real time.
"""

import asyncio
import selectors
import socket
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from rollout_fleet.runtime.threads import SystemThreads

_REAL_STEP_SECONDS = 0.002


class VirtualClock:
    def __init__(self):
        self.loop = None
        self.workers = set()
        """Has an entry for each piece of work that a thread is doing, or is about to do."""
        self._work = threading.local()
        self._now = 1000.0
        self._unix_offset = time.time() - self._now

    def monotonic(self):
        return self._now

    def time(self):
        return self._unix_offset + self._now

    def thread_time(self):
        return 0.0

    def advance(self, seconds):
        self._now += seconds

    def sleep(self, seconds):
        """A worker waits for one of the loop's timers, and does not count as working meanwhile."""
        worker = getattr(self._work, "current", None)
        if worker is None or self.loop is None:
            self.advance(seconds)
            return
        woken = threading.Event()

        def wake():
            self.workers.add(worker)
            woken.set()

        def rest():
            self.workers.discard(worker)
            self.loop.call_later(seconds, wake)

        self.loop.call_soon_threadsafe(rest)
        while not woken.wait(0.05) and not self.loop.is_closed():
            pass

    def counted(self, work):
        """Returns a function that does `work`, which counts as under way from now until that returns."""

        def worker():
            self._work.current = worker
            try:
                work()
            finally:
                self.workers.discard(worker)

        self.workers.add(worker)
        return worker


class CountedThreads(SystemThreads):
    """Real threads, which keep the clock from skipping while they work."""

    def __init__(self, clock):
        self._clock = clock

    def pool(self, size, name):
        return _CountedPool(self._clock, size, name)

    def start(self, work, name, *, daemon):
        return super().start(self._clock.counted(work), name, daemon=daemon)


class _CountedPool(ThreadPoolExecutor):
    def __init__(self, clock, size=None, name=""):
        super().__init__(size, name)
        self._clock = clock

    def submit(self, work, /, *args, **kwargs):
        # The result is a future of our own, so that the loop has heard of it before the work stops counting.
        result = Future()

        def finish():
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(work(*args, **kwargs))
                except BaseException as error:
                    result.set_exception(error)

        def forget(_=None):
            result.cancel()
            self._clock.workers.discard(worker)

        worker = self._clock.counted(finish)
        try:
            super().submit(worker).add_done_callback(forget)
        except RuntimeError:  # the pool is shut down
            forget()
            raise
        return result


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self, clock):
        self.time = clock.monotonic
        super().__init__(_SkippingSelector(clock))
        self.set_default_executor(_CountedPool(clock))
        clock.loop = self


class _SkippingSelector(selectors.DefaultSelector):
    def __init__(self, clock):
        super().__init__()
        self._clock = clock
        with closing(socket.create_server(("127.0.0.1", 0))) as listener:
            self._sender = socket.create_connection(listener.getsockname())
            self._receiver, _ = listener.accept()
        self._sender.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def select(self, timeout=None):
        is_working = bool(self._clock.workers)  # read first: a thread that ends later has woken the loop
        if (ready := super().select(0)) or timeout == 0:
            return ready
        if is_working or timeout is None:
            return self._wait_really(_REAL_STEP_SECONDS if timeout is None else timeout)
        self._flush_loopback()
        if not (ready := super().select(0)):
            self._clock.advance(timeout)
        return ready

    def _wait_really(self, timeout):
        """Counts no more than it asked for, however late a loaded machine wakes this thread."""
        if _is_another_thread_running():
            return super().select(_REAL_STEP_SECONDS)
        step, began = min(timeout, _REAL_STEP_SECONDS), time.monotonic()
        ready = super().select(step)
        self._clock.advance(min(step, time.monotonic() - began))
        return ready

    def _flush_loopback(self):
        """A busy kernel may put off delivering packets. It delivers them in order, so ours comes last."""
        self._sender.send(b".")
        self._receiver.recv(1)

    def close(self):
        self._sender.close()
        self._receiver.close()
        super().close()


def _is_another_thread_running():
    """Returns whether Linux shows another Python thread as runnable (R) or as waiting for the disk (D)."""
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            with suppress(OSError):  # the thread has just ended, or the system has no /proc
                stat = Path(f"/proc/self/task/{thread.native_id}/stat").read_bytes()
                if stat.rpartition(b") ")[2].startswith((b"R", b"D")):
                    return True
    return False
