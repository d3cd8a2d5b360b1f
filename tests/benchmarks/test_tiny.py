"""Every benchmark runs at a tiny size and writes its figures. No figure is held against a threshold.

They share one process, as they do under `make bench`. The cluster tier runs `faults_on_vllm`.
"""

import json
import math

import pytest

from tests.benchmarks.__main__ import main
from tests.benchmarks.support.runner import BENCHMARKS
from tests.benchmarks.support.size import RESULTS


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name != "faults_on_vllm"])
def test_a_benchmark_writes_its_figures(name):
    result = RESULTS / f"{name}.json"
    result.unlink(missing_ok=True)

    main([name])

    figures = json.loads(result.read_text())["figures"]
    assert figures
    assert all(map(math.isfinite, figures.values())), figures
