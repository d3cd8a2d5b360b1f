"""`python -m rollout_fleet.agent.network_check`: an init container for each pod of a replica of several pods.

Such a replica's ranks unpickle whatever reaches their ports, and only a NetworkPolicy closes those. A cluster
whose network plugin ignores policies accepts them all the same, so the pod tests its own before vLLM starts.
"""

import argparse
import asyncio
import sys
from contextlib import AsyncExitStack

import aiohttp
import msgspec

from rollout_fleet.protocol import http
from rollout_fleet.protocol.network_check import CLOSED_PORT, NETWORK_CHECK_PATH, DialRequest, DialResult
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.runtime import clock, network
from rollout_fleet.runtime.process import token_from_environment

_ENFORCEMENT_SECONDS = 15
"""Some network plugins apply a policy only a few seconds after its pod has started."""
_GATEWAY_SECONDS = 120
_DIAL_SECONDS = 10
_RETRY_SECONDS = 1
_OPT_OUT = "or set spec.parallelism.requireNetworkPolicy to false."
_NOT_ENFORCED = (
    "other pods can reach this pod's closed ports, and so could run code in a replica of several pods. "
    "This cluster does not enforce NetworkPolicies, or another policy opens those ports. "
    f"Mend that, {_OPT_OUT}"
)


async def check_network(gateway: str, token: str, pod_ip: str, agent_port: int = AGENT_PORT) -> str | None:
    """Returns why the pod must not start, or None if its closed port cannot be reached."""
    async with AsyncExitStack() as stack:
        for port in (agent_port, CLOSED_PORT):
            server = await network.listen_for_streams(lambda _, writer: writer.close(), pod_ip, port)
            await stack.enter_async_context(server)
        session = await stack.enter_async_context(network.open_session())
        deadline = clock.monotonic() + _GATEWAY_SECONDS
        open_since: float | None = None
        while clock.monotonic() < deadline:
            result = await _ask_to_be_dialled(session, gateway, token, pod_ip)
            if result.reached_closed_port:
                if open_since is None:
                    open_since = clock.monotonic()
                if clock.monotonic() - open_since >= _ENFORCEMENT_SECONDS:
                    return _NOT_ENFORCED
            elif result.reached_agent_port:
                return None
            await asyncio.sleep(_RETRY_SECONDS)
    return (
        f"the NetworkPolicy cannot be checked, as this pod and {gateway} do not reach each other. "
        f"Let them, {_OPT_OUT}"
    )


async def _ask_to_be_dialled(
    session: aiohttp.ClientSession, gateway: str, token: str, pod_ip: str
) -> DialResult:
    """Has a gateway try this pod's ports. The agent's port shows that it can reach the pod at all."""
    url, body = gateway + NETWORK_CHECK_PATH, msgspec.json.encode(DialRequest(pod_ip))
    try:
        async with (
            asyncio.timeout(_DIAL_SECONDS),
            session.post(url, data=body, headers=http.bearer(token)) as response,
        ):
            response.raise_for_status()
            return msgspec.json.decode(await response.read(), type=DialResult)
    except (aiohttp.ClientError, TimeoutError):
        return DialResult(reached_agent_port=False, reached_closed_port=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description="Fails unless the cluster enforces this pod's NetworkPolicy."
    )
    parser.add_argument("--gateway", required=True, help="the fleet's URL")
    parser.add_argument("--pod-ip", required=True)
    flags = parser.parse_args()

    if problem := asyncio.run(check_network(flags.gateway, token_from_environment(), flags.pod_ip)):
        sys.exit(f"error: {problem}")
