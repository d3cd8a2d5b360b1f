"""What the queue's tests share: a clock that they move, child processes, and a view of who is waiting."""

import subprocess
import sys
import threading
import time
from contextlib import contextmanager


class SkippingClock:
    """Its Unix time, by which leases and reservations run out, moves only by `skip`. Waits are real."""

    monotonic = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def __init__(self):
        self._now = time.time()

    def time(self):
        return self._now

    def skip(self, seconds):
        self._now += seconds


@contextmanager
def child(script, *arguments):
    """Runs the script in a new Python, which is killed with SIGKILL at the end of the block."""
    preamble = "import sys; from rollout_fleet import TrajectoryQueue\n"
    command = [sys.executable, "-uc", preamble + script, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.kill()


def watch_waiters(queue, monkeypatch):
    """Returns a set that gains each thread that waits for the queue's index to change."""
    backend = queue._connection.backend
    wait = backend.wait
    threads = set()

    def noting(*arguments):
        threads.add(threading.get_ident())
        wait(*arguments)

    monkeypatch.setattr(backend, "wait", noting)
    return threads
