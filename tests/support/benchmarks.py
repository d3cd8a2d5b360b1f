"""Runs a benchmark at its tiny size."""

import json
import math
import os
import subprocess
import sys

from tests.support.processes import ROOT


def run_tiny(name, module, *arguments):
    """Returns the figures that the run wrote, all of which are finite numbers."""
    result = ROOT / f"build/bench/tiny/{name}.json"
    result.unlink(missing_ok=True)
    environment = os.environ | {"BENCH_SIZE": "tiny"}
    subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT, env=environment, check=True)
    figures = json.loads(result.read_text())["figures"]
    assert all(map(math.isfinite, figures.values())), figures
    return figures
