"""Every benchmark runs at a tiny size and writes its figures. No figure is held against a threshold."""

import pytest

from tests.benchmarks.__main__ import BENCHMARKS
from tests.support.benchmarks import run_tiny


@pytest.mark.parametrize("name", sorted(set(BENCHMARKS) - {"faults_on_vllm"}))  # the cluster tier runs that
def test_a_benchmark_writes_its_figures(name):
    assert run_tiny(name, "tests.benchmarks", name)
