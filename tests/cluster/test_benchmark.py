import json
import math
import sys

from tests.support.processes import ROOT


def test_the_benchmark_of_faults_on_vllm_writes_its_figures(kubectl):
    result = ROOT / "build/bench/tiny/faults_on_vllm.json"
    result.unlink(missing_ok=True)

    kubectl.run(
        "env", f"--chdir={ROOT}", "BENCH_SIZE=tiny", sys.executable, "-m", "tests.benchmarks.faults_on_vllm"
    )

    figures = json.loads(result.read_text())["figures"]
    assert (figures["faults_injected"], figures["violations"]) == (1, 0)
    assert all(map(math.isfinite, figures.values())), figures
