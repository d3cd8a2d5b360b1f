"""Swaps weights by writing only the elements that change. It is plain torch, for any device.

All the slow work is done while the engine serves: every live element is compared with the new checkpoint.
What remains for the pause is to write those that differ and read them back, after which every element is
known to hold the checkpoint's value.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

MAX_SHARE = 0.2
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


@dataclass(frozen=True)
class Edit:
    parameter: str
    live_bits: torch.Tensor
    places: torch.Tensor
    new_bits: torch.Tensor


@torch.inference_mode()
def find_edits(
    placements: Sequence[Placement], read: Callable[[str], torch.Tensor], stop: threading.Event
) -> list[Edit] | None:
    """Writes nothing, so it may run beside decoding. Returns None if it was stopped or a reload is better."""
    room = MAX_SHARE * sum(placement.live.numel() for placement in placements)
    edits = []
    for placement in placements:
        for live, source in _slices(placement.live, placement.part_of(read(placement.tensor))):
            new = source.to(live.device, live.dtype).reshape(-1)
            live_bits = as_bits(live).view(-1)
            places = _differences(live_bits, as_bits(new))
            room -= len(places)
            values = new.index_select(0, places)
            # The reload's own proof names a value that overflows the engine's dtype.
            if room < 0 or stop.is_set() or (source.dtype != live.dtype and values.isinf().any()):
                return None
            if len(places):
                edits.append(Edit(placement.parameter, live_bits, places.int().cpu(), as_bits(values).cpu()))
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
