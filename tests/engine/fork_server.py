"""A program that imports vLLM once, and then forks an engine for each request. It runs in vLLM's Python.

Nearly all of a tiny engine's start goes to imports, which each of its processes repeats. Forked from here, it
starts in a few seconds. Each line of the input is a call as JSON, and is answered by one line of the output.
"""

import contextlib
import ctypes
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

PRELOADED = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.async_llm",
    "vllm.v1.executor.multiproc_executor",
    "vllm.v1.worker.cpu_worker",
    "vllm.model_executor.models.llama",
)
PR_SET_PDEATHSIG = 1
FORK = multiprocessing.get_context("fork")

engines = {}


def preload():
    for module in PRELOADED:
        importlib.import_module(module)
    # vLLM would start fresh interpreters for its core and its workers, and to inspect a model's class.
    multiprocessing.get_context = lambda method=None: FORK
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda work: work()
    gc.freeze()  # so that no collection in an engine has to walk, and thereby copy, all that was imported


def run_engine(args, environment, log):
    from vllm.entrypoints.cli.main import main

    os.setsid()
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    with Path(log).open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    os.environ.update(environment)
    sys.argv = ["vllm", "serve", *args]
    main()


def start(args, environment, log):
    engine = FORK.Process(target=run_engine, args=(args, environment, log))
    engine.start()
    engines[engine.pid] = engine
    return engine.pid


def is_running(pid):
    return pid in engines and engines[pid].is_alive()


def kill(pid):
    """Ends the engine with all its workers, as the end of its container would."""
    if engine := engines.pop(pid, None):
        engine.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
        engine.join()


def serve():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to the output
    preload()
    calls = {call.__name__: call for call in (start, is_running, kill)}
    try:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(calls[name](*arguments)), file=answers, flush=True)
    finally:
        for pid in list(engines):
            kill(pid)


if __name__ == "__main__":
    serve()
