"""Runs every benchmark, or those that are named. Each is a module with `run()`."""

import importlib
import json
import os
import platform
import sys
from pathlib import Path

from tests.benchmarks.support.size import RESULTS
from tests.support.processes import ROOT

BENCHMARKS = (
    "codec",
    "swap",
    "fanout",
    "rollouts",
    "gateway",
    "queue",
    "scale",
    "faults",
    "faults_on_vllm",
    "gpu",
)


def describe_hardware():
    lines = Path("/proc/cpuinfo").read_text().splitlines() if sys.platform == "linux" else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "")
    return {
        "processor": processor or platform.processor(),
        "python": f"{platform.python_version()}, {sys.base_prefix}",
        "cores": os.cpu_count(),
        "load": os.getloadavg()[0],
    }


def has_gpu():
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    names = sys.argv[1:] or BENCHMARKS
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark named {min(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    for name in names:
        if name == "gpu" and not sys.argv[1:] and not has_gpu():
            print("NOT RUN: the gpu benchmark needs a CUDA device.")
            continue
        result = {"hardware": describe_hardware()} | importlib.import_module(f"tests.benchmarks.{name}").run()
        path = RESULTS / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result, indent=2) + "\n")
        print(
            path.relative_to(ROOT),
            *(f"  {figure}: {value:.3g}" for figure, value in result["figures"].items()),
            sep="\n",
        )
