"""The name of one set of weights."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True, slots=True)
class WeightVersion:
    """Versions are ordered by epoch, then by version."""

    epoch: int
    version: int

    def __str__(self) -> str:
        return f"{self.epoch}:{self.version}"


BASE_VERSION = WeightVersion(0, 0)
"""The weights that `spec.model` names."""
