"""What whoever starts engines asks of every kind of engine."""

from dataclasses import dataclass
from typing import Protocol

from rollout_fleet.api.rollout_replica import RolloutReplicaSpec


@dataclass(frozen=True)
class EngineCommand:
    """The command that starts an engine, in the three parts that a container has."""

    program: list[str]
    args: list[str]
    environment: dict[str, str]
    """The variables that the engine needs. The caller adds those of `spec.engine.env`, which win."""


class EngineLauncher(Protocol):
    """Builds the commands for one kind of engine. The engine's Python must be able to import this package."""

    address_variable: str
    """The variable that tells an engine the address at which the other nodes of its replica reach it."""

    def command(self, name: str, spec: RolloutReplicaSpec, port: int) -> EngineCommand:
        """Returns the command for an engine that serves `spec.model` as `name`, on this loopback port."""

    def seed_args(self, seed: str) -> list[str]:
        """Returns further arguments that seed the sampler of a replica on one node.

        With one seed for all, replicas would give the same samples for the same prompt. The seed is text, so
        that it can be a reference to a variable, which the kubelet expands.
        """

    def multinode_prefix(self, nodes: int, domain: str) -> list[str]:
        """Returns what goes before the program on each node of a replica that spans several.

        The prefix finds the other nodes by their names under `domain`, and gives the engine its seed.
        """
