"""`python -m rollout_fleet.controller`"""

import argparse
import logging
from collections.abc import Awaitable

import kopf
import uvloop

from rollout_fleet.controller.handlers import build_kopf_settings, build_registry
from rollout_fleet.controller.metrics import REGISTRY
from rollout_fleet.controller.settings import Settings
from rollout_fleet.controller.workers import Workers
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.protocol.exposition import serving_metrics
from rollout_fleet.protocol.logs import configure_logging
from rollout_fleet.protocol.relay import open_session


async def run_operator(settings: Settings, namespace: str | None, health_port: int | None) -> None:
    kube = await Kube.connect()
    async with open_session() as session:
        workers = Workers(kube, session, settings)
        try:
            # kopf looks for its resources only once, and would run on in silence without them.
            for kind in (kinds.ROLLOUT_REPLICA, kinds.WEIGHT_SYNC):
                await kube.list(kind, namespace or kube.default_namespace)
            await kopf.operator(
                registry=build_registry(workers),
                settings=build_kopf_settings(),
                standalone=True,
                clusterwide=namespace is None,
                namespaces=[namespace] if namespace else [],
                liveness_endpoint=f"http://0.0.0.0:{health_port}/healthz" if health_port else None,
            )
        finally:
            await workers.close()
            await kube.close()


async def with_metrics(operator: Awaitable[None], host: str | None, port: int | None) -> None:
    async with serving_metrics(REGISTRY, host, port):
        await operator


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The Rollout Fleet operator.")
    parser.add_argument("--image", required=True, help="the image for agents and gateways")
    parser.add_argument("--pull-policy", default="IfNotPresent")
    parser.add_argument("--pull-secret", action="append", default=[])
    parser.add_argument("--cuda-image", default="", help="the default image of a cuda engine")
    parser.add_argument("--cpu-image", default="", help="the default image of a cpu engine")
    parser.add_argument("--namespace", help="the default is every namespace")
    parser.add_argument("--bridge-url", default="", help="for the gateways")
    parser.add_argument("--health-port", type=int)
    parser.add_argument("--metrics-host", help="the default is every address")
    parser.add_argument("--metrics-port", type=int)
    flags = parser.parse_args()

    configure_logging("operator")
    for chatty in ("kopf", "aiohttp.access"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    engine_images = {"cuda": flags.cuda_image, "cpu": flags.cpu_image}
    settings = Settings(
        flags.image, engine_images, flags.pull_policy, tuple(flags.pull_secret), flags.bridge_url
    )
    try:
        operator = run_operator(settings, flags.namespace, flags.health_port)
        uvloop.run(with_metrics(operator, flags.metrics_host, flags.metrics_port))
    except KubeError as error:
        raise SystemExit(f"Cannot read the fleet's resources. Are the CRDs installed? {error}") from error
