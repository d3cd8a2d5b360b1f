"""`python -m rollout_fleet.agent`"""

import argparse
import os
from pathlib import Path

from rollout_fleet.agent.app import build_agent
from rollout_fleet.agent.multinode.follower import build_follower
from rollout_fleet.protocol.engine import ENGINE_PORT
from rollout_fleet.protocol.keys import DRAIN_KEY_FILE, derive_drain_key
from rollout_fleet.protocol.pod_group import POD_NAME_VARIABLE, NodeRank
from rollout_fleet.protocol.replica import AGENT_PORT
from rollout_fleet.runtime.logs import configure_logging
from rollout_fleet.runtime.process import serve, token_from_environment

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="The sidecar of one vLLM engine.")
    parser.add_argument("--host", help="the default is every address")
    parser.add_argument("--port", type=int, default=AGENT_PORT)
    parser.add_argument("--engine-url", default=f"http://127.0.0.1:{ENGINE_PORT}")
    parser.add_argument("--ranks", type=int, required=True, help="how many ranks must prove each version")
    parser.add_argument("--stage", type=Path, required=True, help="a folder that the engine also sees")
    parser.add_argument("--store", help="the weight store's URI")
    parser.add_argument("--nodes", type=int, default=1, help="how many pods the replica has")
    parser.add_argument("--domain", help="under which each of those pods has its name")
    flags = parser.parse_args()

    name = os.environ.get(POD_NAME_VARIABLE, "")
    configure_logging("agent", fleet=name.rpartition("-")[0], replica=name)
    token = token_from_environment()
    # An agent that starts again finds its key in place, and must not fail on a volume that has filled up.
    drain_key, key_file = derive_drain_key(token), flags.stage / DRAIN_KEY_FILE
    if not key_file.exists() or key_file.read_text() != drain_key:
        key_file.write_text(drain_key)
    seat = NodeRank.of(name, flags.nodes) if flags.nodes > 1 else None
    crew = [f"http://{pod}.{flags.domain}:{flags.port}" for pod in seat.pods] if seat else []
    if seat and seat.rank:
        app = build_follower(leader=crew[0], stage=flags.stage, store=flags.store, token=token)
    else:
        app = build_agent(
            engine_url=flags.engine_url,
            ranks=flags.ranks,
            stage=flags.stage,
            store=flags.store,
            token=token,
            followers=crew[1:],
            name=name,
        )
    serve(app, flags.host, flags.port, shutdown_seconds=0.5)
