"""Puts a run with simulated engines together."""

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
from tests.faults.simulated_world import SimulatedWorld, judge_tokens
from tests.support.control_plane import control_plane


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
        pid, history = (
            int((self._folder / "plane/kube-apiserver.pid").read_text()),
            History(folder / "history"),
        )

        async def live_through():
            async with (
                SimulatedWorld(installation, pid, folder, history, bug) as world,
                Load(world.fleet, history, Random(seed), deadline=120).running(clients=6),
            ):
                await run_schedule(schedule, world, history, Random(seed))
            self.damaged_pieces = world.damaged_pieces

        asyncio.run(live_through())
        return history, check(history, judge_tokens)


@contextmanager
def simulation(folder):
    with control_plane(folder / "plane") as admin, mock.patch.dict(os.environ, admin.environment):
        yield Simulation(admin, folder)
