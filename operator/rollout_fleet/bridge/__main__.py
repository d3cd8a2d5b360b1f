"""`python -m rollout_fleet.bridge`"""

import argparse

from rollout_fleet.bridge.routes import build_bridge
from rollout_fleet.protocol.bridge import BRIDGE_PORT
from rollout_fleet.runtime.logs import configure_logging
from rollout_fleet.runtime.process import serve

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Acts in Kubernetes for trainers that speak to a gateway.")
    parser.add_argument("--host", help="the default is every address")
    parser.add_argument("--port", type=int, default=BRIDGE_PORT)
    flags = parser.parse_args()

    configure_logging("bridge")
    serve(build_bridge(), flags.host, flags.port, shutdown_seconds=25)
