"""How the operator, the agent and the gateway answer Prometheus."""

from contextlib import AbstractAsyncContextManager

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.metrics import disable_created_metrics

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.protocol.http import METRICS_PATH
from rollout_fleet.runtime.http.server import serving_page

METRICS_PORT = 9090
"""The port of the operator's and the gateways' own metrics. No Service leads to it."""
SECONDS_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
SWAP_STEPS = ("stage", "drain", "pause", "load", "reset", "label", "probe", "check")
"""The timed steps of a swap. Each has a series from the start: Prometheus sees no increase in a new one."""

_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def build_registry() -> CollectorRegistry:
    """Returns a registry that already has the process's memory, CPU time and start time."""
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def metrics_response(*parts: bytes) -> web.Response:
    return web.Response(body=b"".join(parts), headers={"Content-Type": _CONTENT_TYPE})


def serving_metrics(
    registry: CollectorRegistry, host: str | None, port: int | None
) -> AbstractAsyncContextManager[None]:
    """Serves the registry on a port of its own while the block runs. Without `port` it does nothing."""
    return serving_page(METRICS_PATH, lambda: metrics_response(generate_latest(registry)), host, port)


def version_lag(served: WeightVersion, target: WeightVersion) -> int:
    """Returns how many versions `served` is behind. An earlier epoch counts as one: its numbers differ."""
    if served >= target:
        return 0
    return target.version - served.version if served.epoch == target.epoch else 1
