"""Trajectories as torch tensors, for a training step."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NotRequired, TypedDict

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

    from rollout_fleet.trajectories.trajectory import Group, Trajectory

    Device = torch.device | str


class Tensors(TypedDict):
    """The first six have a value for each token: [trajectories, longest] if padded, [1, tokens] if packed."""

    input_ids: "torch.Tensor"
    attention_mask: NotRequired["torch.Tensor"]
    """Only if padded. Transformers finds packed sequences from `position_ids` only when it gets no mask."""
    position_ids: "torch.Tensor"
    loss_mask: "torch.Tensor"
    logprobs: "torch.Tensor"
    versions: "torch.Tensor"
    """The number of each token's version, without its epoch, and -1 where it was not sampled."""
    rewards: "torch.Tensor"
    """One for each trajectory, and NaN if it has none."""
    group_ids: "torch.Tensor"
    """For each trajectory, the place of its group among the items."""
    cu_seqlens: "torch.Tensor"
    """Where each trajectory starts when they are laid end to end, and then their total length."""
    use_cache: NotRequired["torch.Tensor"]
    """Only if packed, and false. With a cache, too, Transformers would read the batch as one sequence."""


def to_tensors(
    items: "Iterable[Group | Trajectory]",
    *,
    packed: bool = False,
    pad_id: int = 0,
    device: "Device" = "cpu",
) -> Tensors:
    """Padding is on the right."""
    import torch

    groups = [list(item) if isinstance(item, Iterable) else [item] for item in items]
    rows = [trajectory for group in groups for trajectory in group]
    lengths = np.array([len(row.token_ids) for row in rows], np.int64)
    present = np.arange(lengths.max(initial=0)) < lengths[:, None]

    def per_token(values: Iterable[Iterable[float]], dtype: type, padding: float) -> "torch.Tensor":
        flat: NDArray[Any] = np.fromiter((value for row in values for value in row), dtype, lengths.sum())
        if packed:
            return torch.from_numpy(flat[None]).to(device)
        padded: NDArray[Any] = np.full(present.shape, padding, dtype)
        padded[present] = flat
        return torch.from_numpy(padded).to(device)

    rewards = [np.nan if row.reward is None else row.reward for row in rows]
    tensors = Tensors(
        input_ids=per_token((row.token_ids for row in rows), np.int64, pad_id),
        position_ids=per_token(map(range, lengths), np.int64, 0),
        loss_mask=per_token((row.loss_mask for row in rows), np.bool_, False),
        logprobs=per_token((row.logprobs for row in rows), np.float32, 0),
        versions=per_token(
            ([each.version if each else -1 for each in row.versions] for row in rows), np.int64, -1
        ),
        rewards=torch.tensor(rewards, dtype=torch.float32, device=device),
        group_ids=torch.tensor(
            [n for n, group in enumerate(groups) for _ in group], dtype=torch.int64, device=device
        ),
        cu_seqlens=torch.tensor([0, *lengths.cumsum()], dtype=torch.int32, device=device),
    )
    if packed:
        tensors["use_cache"] = torch.tensor(False)
    else:
        tensors["attention_mask"] = torch.from_numpy(present).to(device)
    return tensors
