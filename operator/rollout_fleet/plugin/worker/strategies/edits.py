"""Finds the elements that a version changes, and writes them. It is plain torch, for any device.

Finding is the slow part, and writes nothing, so it runs while the engine serves. What remains for the pause
is to write the elements and read them back.
"""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from rollout_fleet.plugin.worker.proof.placement import Placement, as_bits, differing_indices
from rollout_fleet.tensors.dtypes import Bits

_MAX_CHANGED_SHARE = 0.2
"""With more than this share of the elements changed, vLLM's reload needs less time and memory."""

_ReadChanges = Callable[[str], Iterable[tuple[Bits, torch.Tensor, torch.Tensor]]]
"""Gives the changes to the named tensor in batches: ascending flat indices, old values and new values."""


class Drifted(Exception):
    """The parameters are no longer the weights that they were proven to be."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(f"parameter {placement.parameter} differs from the checkpoint")


@dataclass(frozen=True)
class Edit:
    """A change to some elements of one parameter. All but `live_bits` is in host memory, which is larger."""

    parameter: str
    live_bits: torch.Tensor
    """A flat view of the parameter, which `indices` refers to."""
    indices: torch.Tensor
    old_bits: torch.Tensor
    new_bits: torch.Tensor

    def undone(self) -> "Edit":
        return replace(self, old_bits=self.new_bits, new_bits=self.old_bits)


@torch.inference_mode()
def find_edits(
    placements: Sequence[Placement], read: Callable[[str], torch.Tensor], stop: threading.Event
) -> list[Edit] | None:
    """Compares every live element with a checkpoint. Returns None if it was stopped or a reload is better."""
    budget = _MAX_CHANGED_SHARE * sum(placement.live.numel() for placement in placements)
    edits = []
    for placement in placements:
        for live, source in placement.chunks(read(placement.tensor)):
            new = source.to(live.device, live.dtype).reshape(-1)
            live_bits = as_bits(live).view(-1)
            indices = differing_indices(live_bits, as_bits(new))
            values = new.index_select(0, indices)
            budget -= len(indices)
            if budget < 0 or stop.is_set() or _overflows(source, values):
                return None
            if len(indices):
                edits.append(_build_edit(placement, live_bits, indices, values))
    return edits


@torch.inference_mode()
def follow_changes(
    placements: Sequence[Placement], changes: _ReadChanges, stop: threading.Event
) -> list[Edit] | None:
    """Does the work of `find_edits` for a known delta, in a time that follows the delta's size.

    Raises Drifted unless the parameters have the delta's old values wherever it would write.
    """
    edits = []
    for placement in placements:
        dtype = placement.live.dtype
        live_bits = as_bits(placement.live).view(-1)
        for tensor_indices, old, new in changes(placement.tensor):
            picked, live_indices = placement.trace(tensor_indices)
            own = picked if isinstance(picked, slice) else torch.from_numpy(picked)
            values = new[own].to(dtype)
            if stop.is_set() or _overflows(new, values):
                return None
            edit = _build_edit(placement, live_bits, torch.from_numpy(live_indices), values)
            if not torch.equal(edit.old_bits, as_bits(old[own].to(dtype))):
                raise Drifted(placement)
            if len(live_indices):
                edits.append(edit)
    return edits


@torch.inference_mode()
def apply_edits(edits: Sequence[Edit]) -> str | None:
    """Writes the edits and reads them back. Returns the mismatch, or None."""
    for edit in edits:
        device = edit.live_bits.device
        indices = edit.indices.to(device, torch.int64)
        bits = edit.new_bits.to(device)
        edit.live_bits.scatter_(0, indices, bits)
        if not torch.equal(edit.live_bits.gather(0, indices), bits):
            return f"parameter {edit.parameter} did not keep what was written to it"
    return None


def _build_edit(
    placement: Placement, live_bits: torch.Tensor, indices: torch.Tensor, values: torch.Tensor
) -> Edit:
    return Edit(
        parameter=placement.parameter,
        live_bits=live_bits,
        indices=indices.to("cpu", torch.int32 if len(live_bits) < 2**31 else torch.int64),
        old_bits=live_bits.gather(0, indices.to(live_bits.device)).cpu(),
        new_bits=as_bits(values).to("cpu", copy=True),
    )


def _overflows(source: torch.Tensor, cast: torch.Tensor) -> bool:
    """Returns whether casting made a value infinite. That is left to the reload, whose proof names it."""
    return source.dtype != cast.dtype and bool(cast.isinf().any())
