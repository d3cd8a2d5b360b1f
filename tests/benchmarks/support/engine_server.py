"""A simulated engine as a process."""

import argparse

from rollout_fleet.runtime.process import serve
from tests.support.simulated_engine import SimulatedEngine

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--step-seconds", type=float)
    flags = parser.parse_args()
    engine = SimulatedEngine(slots=8192, step_seconds=flags.step_seconds)
    serve(engine.build_app(admits_all=True), flags.host, flags.port, 0)
