"""How busy each replica is at this moment. Unlike an agent's status, this is sent only when asked for."""

from msgspec import Struct

from rollout_fleet.api.version import WeightVersion

LOAD_PATH = "/fleet/load"
"""An agent answers with its `Load`."""
REPLICA_STATS_PATH = "/fleet/replicas"
"""A gateway answers with a list of `ReplicaStats`."""


class Load(Struct, frozen=True):
    """The work that one replica has, from all gateways together."""

    running: int
    """The number of requests that the engine has."""
    held: int
    """The number of requests that wait at the gate, as during a swap."""
    clock: float
    """The agent's monotonic time, with which two readings of `tokens` give a rate."""
    tokens: float | None = None
    """The tokens that this engine process has generated, or None while it does not answer."""
    cache_usage: float | None = None
    """The share of the KV cache that running requests hold."""


class ReplicaStats(Struct, frozen=True):
    """One replica as a gateway sees it. It has no free text, since by default reading it takes no token."""

    name: str
    state: str
    version: WeightVersion | None = None
    slots: int = 0
    load: Load | None = None
