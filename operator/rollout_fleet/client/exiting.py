"""Closes a program's connections when it exits, and fails the exit if a version was lost unnoticed."""

import atexit
import ctypes
import os
import sys
import threading
import traceback

from rollout_fleet.client.fleet import AsyncFleet
from rollout_fleet.client.loop_thread import run_blocking

open_fleets: set[AsyncFleet] = set()
"""The connections of blocking clients that were made in this process, and are not closed yet."""


def _finish_runs() -> None:
    """Finishes each run's last publish. That takes thread pools, which refuse work once `atexit` runs."""
    is_interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
    for fleet in list(open_fleets):
        try:
            run_blocking(fleet._runs.close(patient=not is_interrupted))
        except KeyboardInterrupt:
            open_fleets.clear()  # closing them would wait once more
            _fail_the_exit()
            raise
        except Exception as error:
            traceback.print_exception(error)
            if not is_interrupted:
                _fail_the_exit()


def _close_fleets() -> None:
    while open_fleets:
        run_blocking(open_fleets.pop().close())


def _fail_the_exit() -> None:
    """Makes the process end with status 1, so that a Job whose last version was refused does not succeed.

    Python's exit hooks cannot set the status. The C library's run later, once Python has shut down as usual.
    """
    libc = ctypes.CDLL(None)
    libc.__cxa_atexit(libc._exit, ctypes.c_void_p(1), None)


# These hooks run last to first, and the imports above have registered the one that stops the thread pools.
threading._register_atexit(_finish_runs)  # type: ignore[attr-defined]
atexit.register(_close_fleets)
os.register_at_fork(after_in_child=open_fleets.clear)
