"""The programs of the simulated testbed. All but the engine and the trainer are the product's own."""

import itertools
import multiprocessing.connection
import os
import runpy
import sys
import threading
import time
from functools import partial

import kopf  # noqa: F401  # The fork server imports it once, which spares each new operator a second.

from rollout_fleet import Fenced, Fleet, FleetError, Probe, SyncFailed
from rollout_fleet.agent.app import build_agent
from rollout_fleet.api.rollout_replica import GatewayAuth
from rollout_fleet.gateway.app import build_gateway
from rollout_fleet.runtime.logs import configure_logging
from rollout_fleet.runtime.process import serve
from tests.faults.history import Published
from tests.faults.planted import BUGS
from tests.support.models.toy_tokens import fingerprint, prompt_logprobs
from tests.support.models.toy_weights import save_toy, toy_tensors
from tests.support.simulated_engine import SimulatedEngine

VERSIONS_OF_A_TRAINER = 1000
_LACKS_A_TENSOR, _FAILS_ITS_PROBE = "it lacks a tensor", "it fails its probe"


def launch(program, arguments, environment, log, bug):
    """Runs a program as the whole of this process, which ends when its parent does."""
    with log.open("ab") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    os.environ.update(environment)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if bug:
        BUGS[bug](program.__name__)
    program(*arguments)


def _end_with_parent():
    multiprocessing.connection.wait([multiprocessing.parent_process().sentinel])
    os._exit(1)


def operator(arguments):
    sys.argv[1:] = arguments
    runpy.run_module("rollout_fleet.controller", run_name="__main__")


def agent(address, engine_url, stage, store, token):
    configure_logging("agent")
    serve(build_agent(engine_url=engine_url, ranks=1, stage=stage, store=store, token=token), *address, 0.5)


def engine(address):
    async def build():
        return SimulatedEngine(step_seconds=0.005).build_app()

    serve(build(), *address, 0.5)


def gateway(address, agents, token):
    async def discover():
        return agents

    configure_logging("gateway")
    serve(build_gateway(discover, token, GatewayAuth.CONTROL, "policy"), *address, 0.5)


def trainer(namespace, url, folder, history):
    """Publishes version after version, each with the weights that its number seeds.

    Each new trainer begins at a lower number than the last, so that only its epoch puts it ahead.
    """
    lowest = min((each.number for each in history.events(Published)), default=10**7)
    first = (lowest // VERSIONS_OF_A_TRAINER - 1) * VERSIONS_OF_A_TRAINER
    with Fleet.connect("policy", namespace=namespace, url=url) as fleet:
        history.note(Published(first))
        run = fleet.begin(save_toy(folder, first), version=first)
        for number in itertools.islice(itertools.count(first + 1), VERSIONS_OF_A_TRAINER // 2 - 1):
            try:
                _take_step(partial(run.publish, folder, number), folder, number, history)
            except Fenced:
                return
            except (FleetError, SyncFailed, OSError) as error:
                print(repr(error), flush=True)
            time.sleep(0.05)


def policy_of(number):
    return ("Recompute", "Keep", "Keep", "Drain", "Keep")[number % 5]


def _take_step(publish, folder, number, history):
    """Publishes one version. Its number decides its flaw, its probe, its policy and whether it is awaited."""
    tensors, probed = toy_tensors(number), [1, 2, 3, 4, 5, 6]
    flaw = {4: _LACKS_A_TENSOR, 9: _FAILS_ITS_PROBE}.get(number % 11)
    scored = toy_tensors(0) if flaw == _FAILS_ITS_PROBE else tensors
    has_probe = flaw or number % 2
    probe = Probe(probed, prompt_logprobs(fingerprint(scored), probed), 1e-6) if has_probe else None
    if flaw == _LACKS_A_TENSOR:
        del tensors["model.norm.weight"]
    save_toy(folder, tensors=tensors)
    history.note(Published(number, flaw))
    publication = publish(probe=probe, in_flight_policy=policy_of(number), max_paused=number % 3 + 1)
    if number % 7:  # Otherwise the next version races this one.
        publication.wait()
