"""`spec.parallelism` of a RolloutReplica: how one replica spreads over GPUs and pods."""

from pydantic import ConfigDict, Field

from rollout_fleet.api.meta import Model, rules

_COPY = "(self.tensor * self.pipeline)"
_RANKS = f"({_COPY} * self.data)"
_DIVIDES = f"{_RANKS} % self.nodes == 0"
_POD = f"({_RANKS} / self.nodes)"


class Parallelism(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                _DIVIDES,
                "A replica has tensor * pipeline * data ranks, and each pod gets as many of them. "
                "Give a number of nodes that divides that product.",
            ),
            (
                f"!({_DIVIDES}) || {_COPY} % {_POD} == 0 || {_POD} % {_COPY} == 0",
                "A pod holds whole copies of the model, or a part of one. Choose nodes so that it divides "
                "data, or is a multiple of it.",
            ),
        )
    )

    tensor: int = Field(default=1, ge=1, le=64)
    """Ranks that share each layer."""
    pipeline: int = Field(default=1, ge=1, le=64)
    """Stages that share out the layers."""
    data: int = Field(default=1, ge=1, le=1024)
    """Copies of the model within one replica. For a dense model, more replicas do the same and fail apart."""
    expert: bool = False
    """Gives each rank whole experts of a MoE model, in place of a slice of every expert."""
    nodes: int = Field(
        default=1,
        ge=1,
        le=256,
        json_schema_extra=rules(
            ("self == oldSelf", "The number of nodes cannot change. Create another RolloutReplica for it.")
        ),
    )
    """Pods in each replica. Each asks for tensor * pipeline * data / nodes GPUs. It cannot change."""
    require_network_policy: bool = True
    """A replica of several pods starts only if the cluster enforces its NetworkPolicy. Turn this off only
    if all that can reach the pods may run code in them."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def ranks_per_pod(self) -> int:
        return self.ranks // self.nodes
