"""The size of a run. With BENCH_SIZE=tiny, each benchmark does just enough to show that it still works."""

import os

from tests.support.processes import ROOT

IS_TINY = os.environ.get("BENCH_SIZE") == "tiny"
RESULTS = ROOT / ("build/bench/tiny" if IS_TINY else "build/bench")


def sized(full, *, tiny):
    return tiny if IS_TINY else full
