"""`spec.podTemplate` of a RolloutReplica. Only the fields that a validation rule needs are declared."""

from pydantic import ConfigDict, Field

from rollout_fleet.api.meta import Model, rules


class ContainerOverride(Model):
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra=rules(
            (
                "self.name in ['engine', 'agent'] || has(self.image)",
                "The pod's containers are named engine and agent. Use one of those names, "
                "or give an image to add a container of your own.",
            ),
            (
                "!(self.name in ['engine', 'agent']) || !(has(self.command) || has(self.args))",
                "The fleet writes the command of engine and agent. Put vLLM flags in spec.engine.extraArgs.",
            ),
        ),
    )

    name: str = Field(max_length=63)
    image: str | None = None
    command: list[str] | None = None
    args: list[str] | None = None


class PodSpecOverride(Model):
    model_config = ConfigDict(
        extra="allow",
        json_schema_extra=rules(
            (
                "!has(self.hostNetwork) || !self.hostNetwork",
                "On the host's network the engine's control routes would be open to the whole node. "
                "Remove hostNetwork.",
            )
        ),
    )

    containers: list[ContainerOverride] | None = Field(default=None, max_length=32)
    host_network: bool | None = None


class PodMetadata(Model):
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None


class PodTemplate(Model):
    metadata: PodMetadata | None = None
    spec: PodSpecOverride | None = None
