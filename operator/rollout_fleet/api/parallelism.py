"""`spec.parallelism` of a RolloutReplica: how one replica spreads over GPUs and pods."""

from pydantic import ConfigDict, Field

from rollout_fleet.api.meta import Model, rules

_RANKS_PER_COPY = "(self.tensor * self.pipeline)"
_RANKS = f"({_RANKS_PER_COPY} * self.data)"
_NODES_DIVIDE_RANKS = f"{_RANKS} % self.nodes == 0"
_RANKS_PER_POD = f"({_RANKS} / self.nodes)"


class Parallelism(Model):
    model_config = ConfigDict(
        json_schema_extra=rules(
            (
                _NODES_DIVIDE_RANKS,
                "A replica has tensor * pipeline * data ranks, and each pod gets as many of them. "
                "Give a number of nodes that divides that product.",
            ),
            (
                f"!({_NODES_DIVIDE_RANKS}) || {_RANKS_PER_COPY} % {_RANKS_PER_POD} == 0 "
                f"|| {_RANKS_PER_POD} % {_RANKS_PER_COPY} == 0",
                "A pod holds whole copies of the model, or a part of one. Choose nodes so that it divides "
                "data, or is a multiple of it.",
            ),
        )
    )

    tensor: int = Field(default=1, ge=1, le=64)
    """The tensor-parallel size: the number of ranks that each layer is split over."""
    pipeline: int = Field(default=1, ge=1, le=64)
    """The pipeline-parallel size: the number of stages that the layers are divided among."""
    data: int = Field(default=1, ge=1, le=1024)
    """The data-parallel size: the number of copies of the model in one replica. For a dense model, more
    replicas do the same job and fail independently."""
    expert: bool = False
    """Turns on expert parallelism: each rank holds whole experts of a MoE model, not a slice of each."""
    nodes: int = Field(
        default=1,
        ge=1,
        le=256,
        json_schema_extra=rules(
            ("self == oldSelf", "The number of nodes cannot change. Create another RolloutReplica for it.")
        ),
    )
    """The number of pods in each replica, which cannot change. Each pod asks for
    tensor * pipeline * data / nodes GPUs."""
    require_network_policy: bool = True
    """A replica of several pods starts only if the cluster enforces its NetworkPolicy. Turn this off only
    if everyone who can reach the pods is allowed to run code in them."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data

    @property
    def ranks_per_pod(self) -> int:
        return self.ranks // self.nodes
