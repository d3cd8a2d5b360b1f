"""Runs the bridge in a cluster, as `python -m rollout_fleet.bridge`."""

import argparse
from functools import partial

from aiohttp import web

from rollout_fleet.bridge.routes import build_bridge
from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from rollout_fleet.kube.client import Kube
from rollout_fleet.protocol.bridge import BRIDGE_PORT
from rollout_fleet.runtime.logs import configure_logging
from rollout_fleet.runtime.process import serve


async def _build_on_kubernetes() -> web.Application:
    kube = await Kube.connect()
    app = build_bridge(partial(KubernetesFleetApi, kube))
    app.on_cleanup.append(lambda _: kube.close())
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Acts in Kubernetes for trainers that speak to a gateway.")
    parser.add_argument("--host", help="the default is every address")
    parser.add_argument("--port", type=int, default=BRIDGE_PORT)
    flags = parser.parse_args()

    configure_logging("bridge")
    serve(_build_on_kubernetes(), flags.host, flags.port, shutdown_seconds=25)
