"""The long schedule of faults, with simulated engines. SEED in the environment picks another."""

import os
import tempfile
from pathlib import Path

from tests.faults.schedule import Schedule
from tests.faults.simulation import simulation
from tests.faults.summary import summarize


def run():
    seed = int(os.environ.get("SEED", "1"))
    with tempfile.TemporaryDirectory() as folder, simulation(Path(folder)) as simulated:
        result = summarize(*simulated.run(Schedule(faults=510, in_a_round=51, long_share=0.04), seed))
    return {"engine": "simulated", "seed": seed, "damaged_pieces": simulated.damaged_pieces} | result
