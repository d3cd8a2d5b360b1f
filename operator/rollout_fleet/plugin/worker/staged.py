"""Reads the agent's host copy of a version as torch tensors."""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from rollout_fleet.tensors.dtypes import ITEM_BYTES, TORCH_NAMES, Bits, dtype_name
from rollout_fleet.tensors.experts import find_recipes
from rollout_fleet.tensors.fixed import checksum
from rollout_fleet.tensors.host_copy import HostCopy


class StagedWeights:
    """One version, in the files that the agent has staged at `path`."""

    def __init__(self, path: str) -> None:
        self._copy = HostCopy.open(Path(path))
        overlays = self._copy.record.overlays
        self.parent = overlays[-1].parent if overlays else None
        """The digest of the weights that `changes` starts from."""
        self.shapes = {name: extent.shape for name, extent in self._copy.record.tensors.items()}

    def as_expected(self, names: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields the named tensors, with experts fused or split as those names ask.

        Sorting keeps each layer's tensors together, so that vLLM buffers one layer at a time.
        """
        recipes = find_recipes(names, self.shapes)
        for name in sorted(names):
            if recipe := recipes.get(name):
                yield name, torch.cat([self._elements(*cut) for cut in recipe.cuts]).view(recipe.shape)
            else:
                yield name, self.tensor(name)

    def _elements(self, name: str, start: int, end: int) -> torch.Tensor:
        extent = self._copy.record.tensors[name]
        width = ITEM_BYTES[extent.dtype]
        bits = self._copy.read(extent.start + start * width, extent.start + end * width)
        return _as_tensor(bits, extent.dtype)

    def tensor(self, name: str) -> torch.Tensor:
        extent = self._copy.record.tensors[name]
        values = _as_tensor(self._copy.read(extent.start, extent.end), extent.dtype)
        # torch counts a pair of packed four-bit values as one element.
        return values.view(*extent.shape[:-1], -1) if extent.dtype == "F4" else values.view(extent.shape)

    def changes(self, name: str) -> Iterator[tuple[Bits, torch.Tensor, torch.Tensor]]:
        """Yields a tensor's changes since `parent` in batches: flat indices, old values and new values."""
        extent = self._copy.record.tensors[name]
        for indices, old, new in self._copy.changes(-1, extent.start, extent.end):
            yield indices, _as_tensor(old, extent.dtype), _as_tensor(new, extent.dtype)


def checksum_tensor(tensor: torch.Tensor) -> str:
    """Returns the checksum that the agent finds for the same values in a host copy."""
    data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return checksum(dtype_name(tensor.dtype) or str(tensor.dtype), data.numpy())


def _as_tensor(bits: Bits, dtype: str) -> torch.Tensor:
    kind: torch.dtype = getattr(torch, TORCH_NAMES[dtype])
    return torch.frombuffer(bits, dtype=kind) if bits.size else torch.empty(0, dtype=kind)
