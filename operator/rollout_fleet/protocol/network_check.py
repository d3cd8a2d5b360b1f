"""How a pod learns whether the cluster enforces its NetworkPolicy: it asks a gateway to dial it twice."""

import msgspec

NETWORK_CHECK_PATH = "/fleet/network-check"
CLOSED_PORT = 8081
"""The policy closes this port to gateways, as it does the ports of vLLM's ranks."""


class DialRequest(msgspec.Struct, frozen=True):
    pod_ip: str


class DialResult(msgspec.Struct, frozen=True):
    reached_agent_port: bool
    """The policy leaves that port open. If it cannot be reached either, the check shows nothing."""
    reached_closed_port: bool
