"""How a pod learns whether the cluster enforces its NetworkPolicy: a gateway dials two of its ports."""

import msgspec

NETWORK_CHECK_PATH = "/fleet/network-check"
CLOSED_PORT = 8081
"""The policy closes this port to gateways, as it does the ports of vLLM's ranks."""


class DialRequest(msgspec.Struct, frozen=True):
    """A pod's request to be dialled."""

    pod_ip: str


class DialResult(msgspec.Struct, frozen=True):
    """Which of the pod's ports the gateway reached."""

    reached_agent_port: bool
    """The policy leaves this port open. If it cannot be reached either, the check shows nothing."""
    reached_closed_port: bool
