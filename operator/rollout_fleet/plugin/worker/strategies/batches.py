"""Joins edits into batches, each of which one launch writes, however many tensors it reaches over.

Edits are copied into their batch as soon as they fill it, so a rank holds at most one batch's changes twice.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from rollout_fleet.plugin.worker.strategies.devices import device_of
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.heap import allocate_pages


class Edit(NamedTuple):
    """A change to some elements of one live tensor. Its arrays are integers of either signedness."""

    parameter: str
    live_bits: torch.Tensor
    """A flat, contiguous view of the live tensor as integers, which `indices` refers to."""
    indices: Bits
    old_bits: Bits
    new_bits: Bits
    was_just_read: bool = False
    """Whether `old_bits` were read at these very indices, so that they need no check."""

    def part(self, which: slice) -> "Edit":
        values = (self.indices[which], self.old_bits[which], self.new_bits[which])
        return Edit(self.parameter, self.live_bits, *values, self.was_just_read)


class _Span:
    """One flat view that reaches over several live tensors of one width, so that one launch writes to all.

    The memory between the tensors belongs to others or to nobody. So only checked indices may be used on it.
    """

    def __init__(self, edits: Sequence[Edit]) -> None:
        self._tensors = [(edit.parameter, edit.live_bits) for edit in edits]
        """These views keep the memory alive."""
        self.bits = first = min((edit.live_bits for edit in edits), key=torch.Tensor.data_ptr)
        self.device = device_of(first.device)
        if self.device.has_flat_addresses:
            end = max(edit.live_bits.data_ptr() + edit.live_bits.nbytes for edit in edits)
            storage = torch._C._construct_storage_from_data_pointer(
                first.data_ptr(), first.device, end - first.data_ptr()
            )
            self.bits = first.new_empty(0).set_(storage)

    def start_of(self, live_bits: torch.Tensor) -> int:
        start, misalignment = divmod(live_bits.data_ptr() - self.bits.data_ptr(), live_bits.element_size())
        assert live_bits.is_contiguous() and not misalignment
        return start

    def parameter_at(self, index: int) -> str:
        return next(name for name, bits in self._tensors if 0 <= index - self.start_of(bits) < len(bits))


@dataclass(frozen=True)
class Batch:
    """Values for some places in a span. They are on the host until `uploaded` has moved them."""

    span: _Span
    indices: torch.Tensor
    bits: torch.Tensor

    def uploaded(self) -> "Batch":
        upload = self.span.device.upload
        return Batch(self.span, upload(self.indices), upload(self.bits))

    def write(self) -> torch.Tensor:
        """Writes the values, and returns whether any reads back otherwise."""
        batch = self.uploaded()
        self.span.bits.scatter_(0, batch.indices, batch.bits)
        return batch.differs()

    def differs(self) -> torch.Tensor:
        batch = self.uploaded()
        return self.span.device.differ(batch._read(), batch.bits)

    def first_differing_parameter(self) -> str:
        batch = self.uploaded()
        position = int((batch._read() != batch.bits).byte().argmax())
        return self.span.parameter_at(int(self.indices[position]))

    def _read(self) -> torch.Tensor:
        return self.span.bits.gather(0, self.indices)


class JoinedEdits(NamedTuple):
    """The edits of one batch, in host memory that is not pinned. `indices` refers to the span."""

    span: _Span
    indices: Bits
    old_bits: Bits
    new_bits: Bits
    was_just_read: bool

    def pinned(self) -> tuple[Batch, Batch]:
        """Returns the batches of the old and of the new values, which share their indices."""
        arrays = (self.indices, self.old_bits, self.new_bits)
        indices, old, new = (self.span.device.pin(torch.from_numpy(each)) for each in arrays)
        return Batch(self.span, indices, old), Batch(self.span, indices, new)


@dataclass
class _Waiting:
    """The edits for a batch that is not full yet."""

    edits: list[Edit] = field(default_factory=list)
    count: int = 0


def join_edits(edits: Iterable[Edit]) -> Iterator[JoinedEdits]:
    """Yields each batch as it fills, and then the rest. Raises IndexError for an edit outside its tensor."""
    groups: dict[object, _Waiting] = {}
    for edit in edits:
        live, device = edit.live_bits, device_of(edit.live_bits.device)
        if len(edit.indices) and not 0 <= edit.indices.min() <= edit.indices.max() < live.numel():
            raise IndexError(f"An edit reaches outside parameter {edit.parameter}.")
        # Without flat addresses, each tensor needs batches of its own.
        group = live.device, live.dtype, None if device.has_flat_addresses else id(live)
        while len(edit.indices):
            waiting = groups.setdefault(group, _Waiting())
            taken = min(len(edit.indices), device.batch_elements - waiting.count)
            waiting.edits.append(edit.part(slice(taken)))
            waiting.count += taken
            edit = edit.part(slice(taken, None))
            if waiting.count == device.batch_elements:
                yield _join(groups.pop(group))
    yield from map(_join, groups.values())


def _join(waiting: _Waiting) -> JoinedEdits:
    span = _Span(waiting.edits)
    indices, old, new = _allocate(waiting.count, span.bits.element_size())
    filled = 0
    for edit in waiting.edits:
        part = slice(filled, filled + len(edit.indices))
        np.add(edit.indices, span.start_of(edit.live_bits), out=indices[part], dtype=np.int64)
        old[part], new[part] = edit.old_bits, edit.new_bits
        filled = part.stop
    was_just_read = all(edit.was_just_read for edit in waiting.edits)
    return JoinedEdits(span, indices, old, new, was_just_read)


def _allocate(count: int, width: int) -> tuple[Bits, Bits, Bits]:
    """Returns room for a batch's indices, old values and new values.

    They lie outside the heap, since each thread's heap would go on holding a write that it once made.
    """
    pages = allocate_pages(count * (8 + 2 * width))
    indices = pages[: 8 * count].view(np.int64)
    old, new = pages[8 * count :].view(f"<i{width}").reshape(2, count)
    return indices, old, new
