"""`python -m rollout_fleet.controller`"""

import argparse
import asyncio
import contextlib
import logging
import os
import signal
import socket

import kopf
import uvloop

from rollout_fleet.controller.kubernetes.handlers import SELECTORS, build_kopf_settings, build_registry
from rollout_fleet.controller.kubernetes.lease import Lease
from rollout_fleet.controller.kubernetes.liveness import WatchChecker, serving_liveness
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.controller.status.metrics import REGISTRY
from rollout_fleet.controller.workers import Workers
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.runtime.http.exposition import serving_metrics
from rollout_fleet.runtime.logs import configure_logging
from rollout_fleet.runtime.network import open_session
from rollout_fleet.runtime.open_files import allow_open_files
from rollout_fleet.runtime.process import collect_garbage_seldom, essential_task

log = logging.getLogger("rollout_fleet.controller")

_IDLE_SECONDS = 60
"""A connection to an agent is kept from one sync to the next. The agent would drop it after 75 s."""


async def _run_operator(flags: argparse.Namespace) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # until kopf sets its own
    engine_images = {"cuda": flags.cuda_image, "cpu": flags.cpu_image}
    settings = Settings(
        flags.image, engine_images, flags.pull_policy, tuple(flags.pull_secret), flags.bridge_url
    )
    async with contextlib.AsyncExitStack() as cleanup, open_session(_IDLE_SECONDS) as session:
        kube = await Kube.connect()
        cleanup.push_async_callback(kube.close)
        workers, watch_checker = Workers(kube, session, settings), WatchChecker(SELECTORS)
        async with (
            serving_metrics(REGISTRY, flags.metrics_host, flags.metrics_port),
            serving_liveness(
                lambda: watch_checker.fault or workers.fault, flags.health_host, flags.health_port
            ),
        ):
            await _require_resources(kube, flags.namespace)
            async with (
                Lease(kube, flags.lease, flags.identity, flags.lease_seconds).held(on_lapse=_abdicate),
                contextlib.aclosing(workers),
                essential_task(watch_checker.audit(kube, flags.namespace, 2 * flags.watch_seconds)),
            ):
                await kopf.operator(
                    registry=build_registry(workers, watch_checker),
                    settings=build_kopf_settings(flags.watch_seconds),
                    standalone=True,
                    clusterwide=flags.namespace is None,
                    namespaces=[flags.namespace] if flags.namespace else [],
                )


async def _require_resources(kube: Kube, namespace: str | None) -> None:
    """kopf looks for them only once, and would run on in silence without them."""
    while True:
        try:
            for kind in (kinds.ROLLOUT_REPLICA, kinds.WEIGHT_SYNC):
                await kube.list_versions(kind, namespace)
        except KubeError as error:
            if not error.is_transient:
                raise
            log.warning("%s", error)
            await asyncio.sleep(1)
        else:
            return


def _abdicate() -> None:
    """An orderly exit would let the workers go on for a moment beside those of the next leader."""
    log.critical("The Lease could not be renewed in time. Ending, so that only one operator acts.")
    os._exit(1)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="The Rollout Fleet operator.")
    parser.add_argument("--image", required=True, help="the image for agents and gateways")
    parser.add_argument("--pull-policy", default="IfNotPresent")
    parser.add_argument("--pull-secret", action="append", default=[])
    parser.add_argument("--cuda-image", default="", help="the default image of a cuda engine")
    parser.add_argument("--cpu-image", default="", help="the default image of a cpu engine")
    parser.add_argument("--namespace", help="the default is every namespace")
    parser.add_argument("--bridge-url", default="", help="where gateways find the bridge")
    parser.add_argument("--lease", default="rollout-fleet-operator", help="in the operator's own namespace")
    parser.add_argument("--lease-seconds", type=int, default=15, help="how long a dead leader is waited for")
    parser.add_argument("--identity", default=socket.gethostname(), help="no two that run may share one")
    parser.add_argument("--watch-seconds", type=int, default=30, help="after which a watch is made anew")
    parser.add_argument("--health-host", help="the default is every address")
    parser.add_argument("--health-port", type=int)
    parser.add_argument("--metrics-host", help="the default is every address")
    parser.add_argument("--metrics-port", type=int)
    return parser.parse_args()


if __name__ == "__main__":
    configure_logging("operator")
    for chatty in ("kopf", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    allow_open_files(2**20)
    collect_garbage_seldom()
    try:
        with contextlib.suppress(asyncio.CancelledError):
            uvloop.run(_run_operator(_parse_flags()))
    except KubeError as error:
        raise SystemExit(f"Cannot read the fleet's resources. Are the CRDs installed? {error}") from error
