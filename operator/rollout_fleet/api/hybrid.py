"""`spec.hybrid` of a RolloutReplica: a trainer in each pod, on the engine's GPUs."""

from pydantic import ConfigDict, Field

from rollout_fleet.api.meta import Model


class TrainerContainer(Model):
    model_config = ConfigDict(extra="allow")

    image: str = Field(min_length=1)


class HybridSpec(Model):
    trainer: TrainerContainer
    """The trainer's container, written as in a pod. It is named trainer, and gets the environment
    variables of torchrun and of the fleet."""
    service_account_name: str | None = Field(default=None, min_length=1, max_length=253)
    """The service account that the trainer publishes as. No other container gets its credentials."""
    device_class_name: str = Field(default="gpu.nvidia.com", min_length=1, max_length=253)
    """The DeviceClass of the GPUs that engine and trainer share."""
