from tests.support.benchmarks import run_tiny


def test_the_benchmark_of_faults_on_vllm_writes_its_figures():
    figures = run_tiny("faults_on_vllm", "tests.benchmarks.faults_on_vllm")

    assert (figures["faults_injected"], figures["violations"]) == (1, 0)
