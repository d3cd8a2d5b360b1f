"""One sampled sequence, and the samples of one prompt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

from rollout_fleet.api.version import WeightVersion

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or chat messages."""


@dataclass(frozen=True, kw_only=True)
class Trajectory:
    """The four lists line up: each has one item for every token, the prompt's included."""

    token_ids: list[int]
    loss_mask: list[bool]
    """True where the policy sampled the token."""
    logprobs: list[float]
    """0.0 where the token was not sampled."""
    versions: list[WeightVersion | None]
    """The weights that sampled each token, and None where it was not sampled."""
    text: str
    """The sampled tokens, decoded."""
    finish_reason: str
    """`stop`, `length` or `abort`."""
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def sampled_ids(self) -> list[int]:
        return list(compress(self.token_ids, self.loss_mask))


@dataclass(frozen=True, kw_only=True)
class Group:
    prompt: Prompt
    trajectories: list[Trajectory]

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: int) -> Trajectory:
        return self.trajectories[index]
