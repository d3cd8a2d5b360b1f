"""The version of a fleet's weights."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True, slots=True)
class WeightVersion:
    """Names one set of weights. Versions are ordered by epoch, and then by version."""

    epoch: int
    """Rises when a trainer starts or a version is rolled back."""
    version: int
    """The number within the epoch, which is usually the trainer's step."""

    def __str__(self) -> str:
        return f"{self.epoch}:{self.version}"


BASE_VERSION = WeightVersion(0, 0)
"""The weights that `spec.model` names."""
