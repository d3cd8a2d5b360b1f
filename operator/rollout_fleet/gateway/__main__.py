"""Runs a gateway: `python -m rollout_fleet.gateway`."""

import argparse
import os
from functools import partial

from rollout_fleet.api.names import GATEWAY_PORT
from rollout_fleet.api.rollout_replica import GatewayAuth
from rollout_fleet.gateway.app import build_gateway
from rollout_fleet.gateway.monitoring_routes import with_metrics_port
from rollout_fleet.gateway.routing.pool import resolve_agents
from rollout_fleet.protocol.keys import API_KEY_VARIABLE
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.runtime.logs import configure_logging
from rollout_fleet.runtime.process import serve, token_from_environment

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="One address for a fleet of replicas.")
    parser.add_argument("--host", help="the default is every address")
    parser.add_argument("--port", type=int, default=GATEWAY_PORT)
    parser.add_argument("--metrics-port", type=int, help="for this gateway's own metrics, with no token")
    parser.add_argument("--fleet", required=True, help="its name, which is also the model's")
    parser.add_argument("--agents", required=True, help="a DNS name with one address for each agent")
    parser.add_argument("--agent-port", type=int, default=AGENT_PORT)
    parser.add_argument("--auth", type=GatewayAuth, default=GatewayAuth.ALL)
    parser.add_argument("--shutdown-seconds", type=float, default=5, help="for open requests, at SIGTERM")
    parser.add_argument("--bridge", help="this fleet's URL at the bridge, for other trainers' calls")
    flags = parser.parse_args()

    configure_logging("gateway", fleet=flags.fleet)
    discover = partial(resolve_agents, flags.agents, flags.agent_port)
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    app = build_gateway(discover, token_from_environment(), flags.auth, flags.fleet, flags.bridge, api_key)
    app = with_metrics_port(app, flags.host, flags.metrics_port)
    serve(app, flags.host, flags.port, flags.shutdown_seconds)
