"""The pod group of a replica that spans nodes. Its first pod is the leader, and the rest are followers.

Only the leader takes requests. The followers run further ranks of the same engine.
"""

from dataclasses import dataclass

POD_NAME_VARIABLE = "POD_NAME"
RENDEZVOUS_PORT = 8002
POD_GROUP_LOST = "Another pod of this replica was lost"


@dataclass(frozen=True)
class NodeRank:
    """A pod's replica, and its rank in it. Each replica takes `nodes` StatefulSet ordinals in a row."""

    fleet: str
    replica: int
    rank: int
    nodes: int

    @classmethod
    def of(cls, pod: str, nodes: int) -> "NodeRank":
        """Returns the rank of the pod with this name."""
        fleet, _, ordinal = pod.rpartition("-")
        replica, rank = divmod(int(ordinal), nodes)
        return cls(fleet, replica, rank, nodes)

    @property
    def pods(self) -> list[str]:
        """The names of the replica's pods, the leader's first."""
        return [f"{self.fleet}-{self.replica * self.nodes + rank}" for rank in range(self.nodes)]
