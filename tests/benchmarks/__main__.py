"""Runs every benchmark, or those that are named on the command line."""

import sys

from tests.benchmarks.support.runner import BENCHMARKS, run_benchmark


def has_gpu():
    import torch

    return torch.cuda.is_available()


def main(names):
    if unknown := set(names) - set(BENCHMARKS):
        sys.exit(f"There is no benchmark named {min(unknown)}. There are: {', '.join(BENCHMARKS)}.")
    for name in names or BENCHMARKS:
        if name == "gpu" and not names and not has_gpu():
            print("NOT RUN: the gpu benchmark needs a CUDA device.")
        else:
            run_benchmark(name)


if __name__ == "__main__":
    main(sys.argv[1:])
