"""Finds the elements that a version changes. It works on any device.

Finding is the slow part, and writes nothing, so it runs while the engine serves. `writes` does the rest.
"""

from collections.abc import Callable, Iterable, Iterator

import torch

from rollout_fleet.plugin.worker.proof.placement import (
    Placement,
    as_bits,
    differing_indices,
    flat_bits,
    flat_positions,
)
from rollout_fleet.plugin.worker.strategies.batches import Edit
from rollout_fleet.tensors.dtypes import Bits

_MAX_CHANGED_SHARE = 0.2
"""With more than this share of the elements changed, a reload needs less time and memory."""

_ReadChanges = Callable[[str], Iterable[tuple[Bits, torch.Tensor, torch.Tensor]]]
"""Gives the changes to the named tensor in batches: ascending flat indices, old values and new values."""


class GivenUp(Exception):
    """No write is prepared, so the weights will be reloaded."""


def budget_for(placements: Iterable[Placement]) -> float:
    """Returns how many of these placements' elements may change in a write in place."""
    return _MAX_CHANGED_SHARE * sum(placement.live.numel() for placement in placements)


def within(budget: float, edits: Iterable[Edit]) -> Iterator[Edit]:
    """Yields the edits, and raises GivenUp once they change more than `budget` elements."""
    for edit in edits:
        budget -= len(edit.indices)
        if budget < 0:
            raise GivenUp
        yield edit


@torch.inference_mode()
def find_edits(placements: Iterable[Placement], read: Callable[[str], torch.Tensor]) -> Iterator[Edit]:
    """Compares every live element with a checkpoint.

    It yields an edit for each chunk, even an empty one, so that its caller can stop it at any time.
    """
    for placement in placements:
        for live, source in placement.chunks(read(placement.tensor)):
            edit = find_differences(placement.parameter, live, source.to(live.device, live.dtype))
            if len(edit.indices):
                _refuse_overflow(source.dtype, torch.from_numpy(edit.new_bits).view(live.dtype))
            yield edit


def find_differences(parameter: str, live: torch.Tensor, values: torch.Tensor) -> Edit:
    """Returns the edit that gives a view of a parameter these values, which have its dtype and device.

    The old values are read through the view, so `Write` must still check that they lie at the flat indices.
    """
    old, new = as_bits(live).reshape(-1), as_bits(values).reshape(-1)
    changed = differing_indices(old, new)
    found = (flat_positions(live, changed), old.gather(0, changed), new.gather(0, changed))
    indices, old_bits, new_bits = (each.cpu().numpy() for each in found)
    return Edit(parameter, flat_bits(live), indices, old_bits, new_bits)


@torch.inference_mode()
def follow_changes(placements: Iterable[Placement], changes: _ReadChanges) -> Iterator[Edit]:
    """Does the work of `find_edits` for a known delta, in a time that follows the delta's size.

    It reads no parameter. `Write` checks that they have the delta's old values.
    """
    for placement in placements:
        dtype = placement.live.dtype
        live_bits = flat_bits(placement.live)
        for tensor_indices, old, new in changes(placement.tensor):
            picked, live_indices = placement.trace(tensor_indices)
            own = picked if isinstance(picked, slice) else torch.from_numpy(picked)
            before, after = old[own].to(dtype), new[own].to(dtype)
            _refuse_overflow(new.dtype, after)
            yield Edit(
                placement.parameter, live_bits, live_indices, as_bits(before).numpy(), as_bits(after).numpy()
            )


def _refuse_overflow(source_dtype: torch.dtype, cast: torch.Tensor) -> None:
    """Raises GivenUp if casting made a value infinite. That is left to the reload, whose proof names it."""
    if source_dtype != cast.dtype and cast.isinf().any():
        raise GivenUp
