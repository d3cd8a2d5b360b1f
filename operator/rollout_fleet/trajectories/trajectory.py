"""One sampled sequence, and the samples of one prompt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.trajectories.tensors import Tensors, to_tensors

if TYPE_CHECKING:
    from rollout_fleet.trajectories.tensors import Device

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
    """The sampled tokens, decoded. In an episode, the text that was appended stands between the turns."""
    finish_reason: str
    """`stop` or `length`; from `generate` also `abort`; and `repetition` if vLLM was asked to detect that."""
    metadata: dict[str, Any] = field(default_factory=dict)
    reward: float | None = None
    oldest_version: WeightVersion | None = None
    """The oldest that it ran under. Under Keep, that may be one that read the prompt and sampled nothing."""

    @property
    def sampled_ids(self) -> list[int]:
        return list(compress(self.token_ids, self.loss_mask))

    def since(self, start: int) -> "Trajectory":
        """Without the tokens before that place."""
        return replace(
            self,
            token_ids=self.token_ids[start:],
            loss_mask=self.loss_mask[start:],
            logprobs=self.logprobs[start:],
            versions=self.versions[start:],
        )

    def to_tensors(self, *, packed: bool = False, pad_id: int = 0, device: "Device" = "cpu") -> Tensors:
        return to_tensors([self], packed=packed, pad_id=pad_id, device=device)


@dataclass(frozen=True, kw_only=True)
class Group:
    prompt: Prompt
    trajectories: list[Trajectory]
    index: int = 0
    """The prompt's place among those that were given."""
    metadata: dict[str, Any] = field(default_factory=dict)
    """In a stream, the other fields of the prompt's row."""
    staleness: int | None = None
    """In a stream: the last version published when it was handed over, minus the oldest that it ran under."""

    @property
    def rewards(self) -> list[float | None]:
        return [trajectory.reward for trajectory in self]

    def to_tensors(self, *, packed: bool = False, pad_id: int = 0, device: "Device" = "cpu") -> Tensors:
        return to_tensors([self], packed=packed, pad_id=pad_id, device=device)

    def __iter__(self) -> Iterator[Trajectory]:
        return iter(self.trajectories)

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: int) -> Trajectory:
        return self.trajectories[index]
