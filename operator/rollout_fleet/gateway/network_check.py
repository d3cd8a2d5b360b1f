"""Dials a replica's pod from outside, for that pod's check of its NetworkPolicy."""

import asyncio

from aiohttp import web
from yarl import URL

from rollout_fleet.gateway.routing.pool import Discover
from rollout_fleet.protocol import http
from rollout_fleet.protocol.network_check import CLOSED_PORT, NETWORK_CHECK_PATH, DialRequest, DialResult
from rollout_fleet.runtime import network
from rollout_fleet.runtime.http.server import json_response, read_body, refusal

_DIAL_SECONDS = 3


def add_to(app: web.Application, discover: Discover) -> None:
    """Adds the route by which a pod asks to be dialled."""

    async def dial(request: web.Request) -> web.Response:
        pod_ip = (await read_body(request, DialRequest)).pod_ip
        # Only the fleet's own pods are dialled, so the route is no way to scan the network.
        agent = next((url for url in map(URL, await discover() or ()) if url.host == pod_ip), None)
        if agent is None or agent.port is None:
            return refusal(http.UNAVAILABLE, "DNS does not list that address among the fleet's pods.")
        reached = await asyncio.gather(_connects(pod_ip, agent.port), _connects(pod_ip, CLOSED_PORT))
        return json_response(DialResult(*reached))

    app.router.add_post(NETWORK_CHECK_PATH, dial)


async def _connects(host: str, port: int) -> bool:
    try:
        async with asyncio.timeout(_DIAL_SECONDS):
            _, writer = await network.connect(host, port)
    except OSError:  # which includes the timeout of a dropped packet
        return False
    writer.close()
    return True
