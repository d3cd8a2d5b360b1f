"""Processes that are started again when they end, as a kubelet would, and that can be killed or frozen."""

import asyncio
import contextlib
import multiprocessing
import os
import resource
import signal

from tests.faults.programs import launch

# Each is forked from a process that has done the imports, so that a restart takes milliseconds.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "tests.faults.programs"])


class Freezer:
    """Stops and continues a process. Faults overlap, so it continues only when the last of them has ended."""

    def __init__(self, pid=None):
        self._pid = pid
        self._holds = 0

    @contextlib.contextmanager
    def frozen(self):
        self._holds += 1
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._holds -= 1
            if not self._holds:
                self._signal(signal.SIGCONT)

    def _signal(self, number):
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, number)


class Container(Freezer):
    """A program that is started again whenever it ends, unless a fault holds it down."""

    def __init__(self, program, *arguments, environment, log, bug):
        super().__init__()
        self._launch = program, arguments, environment, log, bug

    async def run(self):
        loop = asyncio.get_running_loop()
        while True:
            while self._holds:
                await asyncio.sleep(0.02)
            process, ended = _CONTEXT.Process(target=launch, args=self._launch), asyncio.Event()
            process.start()
            self._pid = process.pid
            loop.add_reader(process.sentinel, ended.set)
            try:
                await ended.wait()
            finally:
                loop.remove_reader(process.sentinel)
                self._pid = None
                process.kill()
                process.join()
                process.close()
            await asyncio.sleep(0.1)

    @contextlib.contextmanager
    def killed(self):
        with self.frozen():
            self._signal(signal.SIGKILL)
            yield

    @contextlib.contextmanager
    def without_room(self):
        """Makes the process's writes to files fail, as on a full volume."""
        self._limit_files(0)
        try:
            yield
        finally:
            self._limit_files(resource.RLIM_INFINITY)

    def _limit_files(self, size):
        if self._pid:
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(self._pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
