"""The pods of one replica. The first is its leader, which alone serves, and the rest are its followers."""

from dataclasses import dataclass

POD_NAME_VARIABLE = "POD_NAME"
RENDEZVOUS_PORT = 8002
POD_GROUP_LOST = "Another pod of this replica was lost"


@dataclass(frozen=True)
class NodeRank:
    """Where a pod belongs. A StatefulSet numbers its pods, and each replica takes `nodes` in a row."""

    fleet: str
    replica: int
    rank: int
    nodes: int

    @classmethod
    def of(cls, pod: str, nodes: int) -> "NodeRank":
        fleet, _, index = pod.rpartition("-")
        return cls(fleet, *divmod(int(index), nodes), nodes)

    @property
    def pods(self) -> list[str]:
        """The leader's name, and then its followers'."""
        return [f"{self.fleet}-{self.replica * self.nodes + rank}" for rank in range(self.nodes)]
