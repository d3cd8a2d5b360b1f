"""Writes edits into live tensors, at the addresses that those have, so that CUDA graphs stay valid.

A `Write` is made while the engine serves. It turns the edits' indices into addresses, joins them into a few
batches, and moves those to the device. The pause is then one scatter and one gather for each batch, however
many tensors the model has, and a single wait.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate

import torch

from rollout_fleet.plugin.worker.strategies.batches import Batch, Edit, join_edits
from rollout_fleet.plugin.worker.strategies.devices import Device, first_raised
from rollout_fleet.plugin.worker.strategies.edits import GivenUp


class Drifted(Exception):
    """The parameters are no longer the weights that they were proven to be."""

    def __init__(self, parameter: str) -> None:
        super().__init__(f"parameter {parameter} differs from the checkpoint")


class Write:
    """Edits that are ready to be written. Making it raises Drifted unless their old values are in place.

    The end of `edits` says that they are the whole version. So a source that gives up must raise.
    Once `stop` is set, making it raises GivenUp at the next edit or batch.
    """

    def __init__(self, edits: Iterable[Edit], stop: threading.Event | None = None) -> None:
        self._undoing: dict[Device, list[Batch]] = defaultdict(list)
        self._doing: dict[Device, list[Batch]] = defaultdict(list)
        unchecked: dict[Device, list[Batch]] = defaultdict(list)
        # torch keeps what it has pinned, so nothing is pinned for edits that are then given up.
        unpinned = deque(join_edits(_until_stopped(edits, stop)))
        while unpinned:
            _give_up_if_stopped(stop)
            joined = unpinned.popleft()  # so that each batch is freed as soon as it has its pinned copy
            device, (old, new) = joined.span.device, joined.pinned()
            self._undoing[device].append(old)
            self._doing[device].append(new)
            if not joined.was_just_read:
                unchecked[device].append(old)

        for device, batches in self._doing.items():
            with device.aside():
                self._doing[device] = _staged(batches, device.spare_bytes)
                # At least one batch is checked, and last, so that the wait for it also covers the uploads.
                to_check = unchecked[device] or self._undoing[device][-1:]
                if parameter := _run(Batch.differs, {device: to_check}):
                    raise Drifted(parameter)

    def apply(self) -> str | None:
        """Writes the edits, once, and reads them back. Returns the mismatch, or None."""
        batches = self._doing
        del self._doing  # which gives the device its memory back
        return _write(batches)

    def undo(self) -> str | None:
        return _write(self._undoing)


def _until_stopped(edits: Iterable[Edit], stop: threading.Event | None) -> Iterator[Edit]:
    for edit in edits:
        _give_up_if_stopped(stop)
        yield edit


def _give_up_if_stopped(stop: threading.Event | None) -> None:
    if stop and stop.is_set():
        raise GivenUp


def _staged(batches: list[Batch], spare_bytes: int) -> list[Batch]:
    """Returns the batches with as many on the device as it has room for. The pause uploads the others."""
    totals = accumulate(batch.indices.nbytes + batch.bits.nbytes for batch in batches)
    fitting = sum(total <= spare_bytes for total in totals)
    try:
        return [batch.uploaded() for batch in batches[:fitting]] + batches[fitting:]
    except torch.OutOfMemoryError:  # vLLM may have capped torch's memory below what is free
        return batches


def _write(batches: dict[Device, list[Batch]]) -> str | None:
    parameter = _run(Batch.write, batches)
    return parameter and f"parameter {parameter} did not keep what was written to it"


def _run(work: Callable[[Batch], torch.Tensor], batches: dict[Device, list[Batch]]) -> str | None:
    """Runs all batches and then waits once for each device. Returns a parameter that differs, if any does."""
    flags: list[tuple[Batch, torch.Tensor]] = []
    for device, its_own in batches.items():
        flags += zip(its_own, device.run(work, its_own), strict=True)
    differing = first_raised(flags)
    return differing.first_differing_parameter() if differing else None
