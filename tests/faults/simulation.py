"""Runs schedules of faults against simulated testbeds that share one control plane."""

import asyncio
import itertools
import os
from contextlib import contextmanager
from random import Random
from unittest import mock

from tests.control_plane.installation import Installation
from tests.faults.checker import check
from tests.faults.history import History
from tests.faults.load import Load
from tests.faults.schedule import run_schedule
from tests.faults.simulated_testbed import SimulatedTestbed, check_tokens
from tests.support.servers.control_plane import control_plane


class Simulation:
    def __init__(self, admin, folder):
        self._admin = admin
        self._folder = folder
        self._runs = itertools.count()

    def run(self, schedule, seed, bug=None):
        """Returns the history and its violations. Each run has a namespace and operators of its own."""
        name = f"run-{next(self._runs)}"
        (folder := self._folder / name).mkdir()
        values = ("singleNamespace=true", f"crds.install={name == 'run-0'}".lower())
        installation = Installation(self._admin, name, folder, *values).install()
        api_server_pid = int((self._folder / "plane/kube-apiserver.pid").read_text())
        history = History(folder / "history")

        async def run_under_faults():
            async with (
                SimulatedTestbed(installation, api_server_pid, folder, history, bug) as testbed,
                Load(testbed.fleet, history, Random(seed), deadline=120).running(clients=6),
            ):
                await run_schedule(schedule, testbed, history, Random(seed))
            self.damaged_pieces = testbed.damaged_pieces

        asyncio.run(run_under_faults())
        return history, check(history, check_tokens)


@contextmanager
def simulation(folder):
    with control_plane(folder / "plane") as admin, mock.patch.dict(os.environ, admin.environment):
        yield Simulation(admin, folder)
