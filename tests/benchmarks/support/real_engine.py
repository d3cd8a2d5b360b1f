"""Starts the vLLM that a benchmark measures."""

import atexit
import shutil
from functools import cache

from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.size import IS_TINY, RESULTS
from tests.engine.vllm_process import ForkServer, running_vllm


def benchmark_vllm(folder, **settings):
    """Returns a context manager for an engine with the benchmarks' model.

    A tiny run is mostly the start of vLLM, so its engines share one import. A full run does not.
    """
    fork_server = _shared_fork_server() if IS_TINY else None
    return running_vllm(folder, model=checkpoints.model_folder(), fork_server=fork_server, **settings)


@cache
def _shared_fork_server():
    folder = RESULTS / "fork-server"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    server = ForkServer(folder)
    atexit.register(server.close)
    return server
