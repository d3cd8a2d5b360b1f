"""Runs the long schedule of faults, with simulated engines. SEED in the environment picks another."""

import os
import tempfile
from pathlib import Path

from tests.benchmarks.support.size import sized
from tests.faults.schedule import Schedule
from tests.faults.simulation import simulation
from tests.faults.summary import summarize

SCHEDULE = sized(Schedule(faults=510, in_a_round=51, long_share=0.04), tiny=Schedule(faults=2, in_a_round=2))


def run():
    seed = int(os.environ.get("SEED", "1"))
    with tempfile.TemporaryDirectory() as folder, simulation(Path(folder)) as simulated:
        result = summarize(*simulated.run(SCHEDULE, seed))
    return {"engine": "simulated", "seed": seed, "damaged_pieces": simulated.damaged_pieces} | result
