"""Swaps weights by writing only the elements that change. It is plain torch, for any device.

All the slow work is done while the engine serves. If the agent knows the changes from the weights that are
held, they are mapped to this rank's parameters, which must have the old values there. Otherwise every live
element is compared with the new checkpoint. What remains for the pause is to write and read back.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from rollout_fleet.tensors.dtypes import Bits

_MAX_SHARE = 0.2
"""With more than this share of the elements changed, vLLM's reload needs less time and memory."""
_CPU_ELEMENTS, _DEVICE_ELEMENTS = 2**20, 2**24
"""Compared at once. Little fits a CPU's cache, and little of a serving GPU's memory is free."""
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """Compared as numbers, a NaN would differ from itself and the two zeros would not differ."""
    return tensor.view(_INTEGERS[tensor.element_size()])


@dataclass(frozen=True)
class Placement:
    """One part of a checkpoint's tensor, and the stretch of a parameter that holds it on this rank."""

    parameter: str
    live: torch.Tensor
    """A contiguous view of the parameter."""
    tensor: str
    offset: int
    strides: tuple[int, ...]

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.live.shape, self.strides, int(tensor.storage_offset()) + self.offset)

    @property
    def is_traceable(self) -> bool:
        """Whether each of the tensor's elements goes to one place at most, which `trace` can find."""
        reach = 0
        for stride, size, _ in sorted(self._axes()):
            if stride <= reach:
                return False
            reach += stride * (size - 1)
        return True

    def trace(self, places: Bits) -> tuple[Bits | slice, Bits]:
        """Which of these rising places in the tensor are on this rank, and where in `live` they are."""
        axes = sorted(self._axes(), reverse=True)
        if all(stride == live_stride for stride, _, live_stride in axes):
            which = slice(*places.searchsorted([self.offset, self.offset + self.live.numel()]))
            return which, places[which] - self.offset
        rest, found = places - self.offset, np.zeros_like(places)
        is_here = rest >= 0
        for stride, size, live_stride in axes:
            index, rest = np.divmod(rest, stride)
            is_here &= index < size
            found += index * live_stride
        is_here &= rest == 0
        return is_here, found[is_here]

    def _axes(self) -> list[tuple[int, int, int]]:
        return [
            axis
            for axis in zip(self.strides, self.live.shape, self.live.stride(), strict=True)
            if axis[1] > 1
        ]


@dataclass(frozen=True)
class Edit:
    parameter: str
    live_bits: torch.Tensor
    places: torch.Tensor
    old_bits: torch.Tensor
    new_bits: torch.Tensor

    def undone(self) -> "Edit":
        return replace(self, old_bits=self.new_bits, new_bits=self.old_bits)


_KnownChanges = Callable[[str], Iterable[tuple[Bits, torch.Tensor, torch.Tensor]]]
"""For a tensor's name: rising places, with their old and new values."""


class Drifted(Exception):
    """The parameters are not the weights that they were proven to be."""


@torch.inference_mode()
def follow_changes(
    placements: Sequence[Placement], changes: _KnownChanges, stop: threading.Event
) -> list[Edit] | None:
    """As `find_edits`, in a time that follows the size of the change."""
    edits = []
    for placement in placements:
        live = placement.live
        live_bits = as_bits(live).view(-1)
        for in_tensor, old, new in changes(placement.tensor):
            which, found = placement.trace(in_tensor)
            taken = which if isinstance(which, slice) else torch.from_numpy(which)
            places, values = torch.from_numpy(found), new[taken].to(live.dtype)
            if stop.is_set() or _overflows(new, values):
                return None
            edit = _edit(placement, live_bits, places, values)
            if not torch.equal(edit.old_bits, as_bits(old[taken].to(live.dtype))):
                raise Drifted(f"parameter {placement.parameter} differs from the checkpoint")
            if len(places):
                edits.append(edit)
    return edits


@torch.inference_mode()
def find_edits(
    placements: Sequence[Placement], read: Callable[[str], torch.Tensor], stop: threading.Event
) -> list[Edit] | None:
    """Writes nothing, so it may run beside decoding. Returns None if it was stopped or a reload is better."""
    room = _MAX_SHARE * sum(placement.live.numel() for placement in placements)
    edits = []
    for placement in placements:
        for live, source in _slices(placement.live, placement.part_of(read(placement.tensor))):
            new = source.to(live.device, live.dtype).reshape(-1)
            live_bits = as_bits(live).view(-1)
            places = _differences(live_bits, as_bits(new))
            room -= len(places)
            values = new.index_select(0, places)
            if room < 0 or stop.is_set() or _overflows(source, values):
                return None
            if len(places):
                edits.append(_edit(placement, live_bits, places, values))
    return edits


@torch.inference_mode()
def apply_edits(edits: Sequence[Edit]) -> str | None:
    """Returns what is wrong with the parameters afterwards, or None."""
    for edit in edits:
        places, bits = (
            edit.places.to(edit.live_bits.device, torch.int64),
            edit.new_bits.to(edit.live_bits.device),
        )
        edit.live_bits.scatter_(0, places, bits)
        if not torch.equal(edit.live_bits.gather(0, places), bits):
            return f"parameter {edit.parameter} did not keep what was written to it"
    return None


@torch.inference_mode()
def holds(placement: Placement, tensor: torch.Tensor) -> bool:
    for live, source in _slices(placement.live, placement.part_of(tensor)):
        expected = source.to(live.device, live.dtype).reshape(-1)
        if len(_differences(as_bits(live).view(-1), as_bits(expected))):
            return False
    return True


def _edit(placement: Placement, live_bits: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> Edit:
    """Its lists wait in host memory, of which there is more."""
    old_bits = live_bits.gather(0, places.to(live_bits.device)).cpu()
    compact = places.to("cpu", torch.int32 if len(live_bits) < 2**31 else torch.int64)
    return Edit(placement.parameter, live_bits, compact, old_bits, as_bits(values).to("cpu", copy=True))


def _overflows(source: torch.Tensor, cast: torch.Tensor) -> bool:
    """Such a value is left to the reload, whose own proof names it."""
    return source.dtype != cast.dtype and bool(cast.isinf().any())


def _slices(live: torch.Tensor, source: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    if live.numel() and live.dim():
        elements = _CPU_ELEMENTS if live.is_cpu else _DEVICE_ELEMENTS
        rows = max(1, elements * len(live) // live.numel())
        yield from zip(live.split(rows), source.split(rows), strict=True)
    elif live.numel():
        yield live.view(1), source.view(1)


def _differences(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if left.is_cpu:  # numpy is several times faster at this
        return torch.from_numpy(np.flatnonzero(left.numpy() != right.numpy()))
    return (left != right).nonzero().view(-1)
