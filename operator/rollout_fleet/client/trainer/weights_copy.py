"""Takes a copy of a trainer's weights, so that training can go on while they are written."""

import importlib.util
import itertools
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from rollout_fleet.client.trainer.host_memory import allocate_pinned, is_worth_pinning
from rollout_fleet.client.trainer.modules import with_true_dtype
from rollout_fleet.client.trainer.weights_source import Source, check_whole, is_sharded
from rollout_fleet.tensors.dtypes import ITEM_BYTES, TORCH_NAMES, Bits, dtype_name
from rollout_fleet.tensors.tensor import CASTABLE, RawTensor, TensorSpec
from rollout_fleet.weights.format.blocks import Block, Tensors, partition, plan_ranges
from rollout_fleet.weights.packing import read_folder
from rollout_fleet.weights.parallel import in_parallel
from rollout_fleet.weights.store.process_group import ProcessGroup
from rollout_fleet.weights.store.writer import Contents

if TYPE_CHECKING:
    import torch


class WeightsCopy:
    """Host memory for one version. It is filled again and again, since fresh memory costs more than the copy.

    Floating-point tensors are cast down to `dtypes`, as the engine would do on loading them.
    """

    def __init__(self, dtypes: Mapping[str, str] | None = None) -> None:
        self._dtypes = dtypes or {}
        self._arrays: dict[str, Bits] = {}
        self._pinned: WeakValueDictionary[str, Bits] = WeakValueDictionary()
        """The arrays that were made for copies from a GPU. A model may move there after its first version."""
        self._owners: dict[str, int] = {}
        """The rank that published each tensor the last time."""
        self._busy_devices: set[torch.device] = set()

    def fill(self, source: Source, process_group: ProcessGroup | None = None) -> Contents:
        """Copies the weights, and returns them once that has ended. Each rank keeps only its own share."""
        side_files: Mapping[str, bytes] = source.side_files
        with self._awaiting_copies():
            if process_group and process_group.size > 1:
                tensor_specs = self._fill_together(source, process_group)
            elif source.folder:
                with read_folder(source.folder) as contents:
                    tensor_specs, side_files = self._fill_from_files(contents.tensors), contents.side_files
            else:
                tensor_specs = source.plain(
                    (name, self._fill_alone(source, name, each)) for name, each in source.pairs
                )
        return Contents(self._tensors(tensor_specs), with_true_dtype(side_files, tensor_specs))

    def _fill_alone(self, source: Source, wrapped: str, tensor: Any) -> TensorSpec:
        (name,) = source.plain([(wrapped, tensor)])
        spec = self._spec_of(name, tensor)
        if is_sharded(tensor) and tensor.device_mesh.size() > 1:
            raise ValueError(f"Tensor {name} is sharded. Call begin() on all ranks, with the sharded model.")
        self._copy(name, spec, tensor.detach().to_local() if is_sharded(tensor) else tensor, source.is_lazy)
        return spec

    def _fill_together(self, source: Source, process_group: ProcessGroup) -> dict[str, TensorSpec]:
        """Copies each tensor on the one rank that publishes it, which is its owner.

        The owner of a tensor depends on all the others, so it is known only once the last has been seen.
        """
        retained: dict[str, Any] = {}  # the tensors that stay valid, and so can wait for their owners
        holders: dict[str, int] = {}  # the rank that has copied each of the others

        def receive(wrapped: str, tensor: Any) -> TensorSpec:
            (name,) = source.plain([(wrapped, tensor)])
            spec = self._spec_of(name, tensor)
            if not source.is_lazy or is_sharded(tensor):
                retained[name] = tensor
                return spec
            # The iterator may reuse this memory, or partition this parameter again. So one rank takes it now:
            # its last owner, or else any.
            holders[name] = self._owners.get(name, zlib.crc32(name.encode()) % process_group.size)
            if holders[name] == process_group.rank:
                self._copy(name, spec, tensor, is_transient=True)
            return spec

        def receive_all() -> dict[str, TensorSpec]:
            if source.folder:
                raise ValueError(
                    "The ranks of a collective run publish tensors. A folder takes a run of its own."
                )
            return source.plain((name, receive(name, tensor)) for name, tensor in source.pairs)

        tensor_specs = process_group.on_every_rank(receive_all)
        process_group.check_same((tensor_specs, holders), "tensors")
        self._owners = {
            span.name: rank
            for rank, ranges in enumerate(partition(plan_ranges(tensor_specs), process_group.size))
            for block_range in ranges
            for span in block_range[0].spans
        }
        process_group.all_gather(lambda: self._hand_over(holders, tensor_specs, process_group))
        process_group.all_gather(lambda: self._take_own(retained, tensor_specs, process_group))
        return tensor_specs

    def _hand_over(
        self, holders: Mapping[str, int], tensor_specs: Mapping[str, TensorSpec], process_group: ProcessGroup
    ) -> None:
        """Moves each tensor from the rank that took it to its owner. The next time, none has to move."""
        for name, holder in sorted(holders.items()):
            owner = self._owners[name]
            if holder == process_group.rank != owner:
                process_group.send(self._arrays.pop(name), owner)
            elif owner == process_group.rank != holder:
                process_group.receive(self._array_for(name, tensor_specs[name]), holder)

    def _take_own(
        self, state: Mapping[str, Any], tensor_specs: Mapping[str, TensorSpec], process_group: ProcessGroup
    ) -> None:
        """Copies the tensors that this rank owns, and sends its shards of the others to their owners."""
        from rollout_fleet.client.trainer.weights_gather import Wanted, gather_to_owners

        sharded = {
            name: Wanted(tensor, _torch_dtype(tensor_specs[name]), self._owners[name])
            for name, tensor in state.items()
            if is_sharded(tensor)
        }
        whole = (
            (name, state[name]) for name in state.keys() - sharded if self._owners[name] == process_group.rank
        )
        fault = None
        for name, tensor in itertools.chain(whole, gather_to_owners(sharded)):
            try:
                self._copy(name, tensor_specs[name], tensor)
            except (MemoryError, RuntimeError) as error:
                fault = error  # the other ranks are waiting for this one's next shards
        if fault:
            raise fault

    def _fill_from_files(self, stored: Tensors) -> dict[str, TensorSpec]:
        can_cast = importlib.util.find_spec("torch") is not None
        tensor_specs = {
            name: self._as_served(name, spec) if can_cast else spec
            for name, spec in stored.tensor_specs.items()
        }
        arrays = {name: self._array_for(name, spec) for name, spec in tensor_specs.items()}

        def copy(block: Block) -> None:
            for (name, start, end), part in zip(block.spans, stored.read(block), strict=True):
                old, new = stored.tensor_specs[name], tensor_specs[name]
                array = arrays[name][start * new.width // old.width : end * new.width // old.width]
                if old == new:
                    array[:] = part
                elif len(part):
                    _as_torch(array, new).copy_(_as_torch(part.copy(), old))

        in_parallel(copy, itertools.chain(*stored.ranges), stored.threads)
        return tensor_specs

    def _spec_of(self, name: str, tensor: "torch.Tensor") -> TensorSpec:
        check_whole(name, tensor)
        dtype, shape = dtype_name(tensor.dtype), tuple(tensor.shape)
        if dtype is None:
            raise ValueError(f"Tensor {name} has dtype {tensor.dtype}, which safetensors cannot hold.")
        # torch counts a pair of packed four-bit values as one element.
        return self._as_served(
            name, TensorSpec(dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape)
        )

    def _as_served(self, name: str, spec: TensorSpec) -> TensorSpec:
        """Returns the spec in the engine's dtype, if that is narrower."""
        served = self._dtypes.get(name)
        narrows = spec.dtype in CASTABLE and served in CASTABLE and ITEM_BYTES[served] < spec.width
        return TensorSpec(served, spec.shape) if served and narrows else spec

    def _copy(self, name: str, spec: TensorSpec, tensor: "torch.Tensor", is_transient: bool = False) -> None:
        """Copies one tensor. From a GPU that is only queued, unless its memory is about to be reused."""
        array = self._array_for(name, spec)
        if is_worth_pinning(tensor, spec.nbytes) and self._pinned.get(name) is not array:
            array = self._arrays[name] = self._pinned[name] = allocate_pinned(spec.nbytes, tensor.device)
        if tensor.is_cuda:
            self._busy_devices.add(tensor.device)
        if len(array):
            target = _as_torch(array, spec).view(tensor.shape)
            target.copy_(tensor.detach(), non_blocking=tensor.is_cuda and not is_transient)

    @contextmanager
    def _awaiting_copies(self) -> Iterator[None]:
        """Waits for the copies that the block queued, even after an error, as their memory may be freed."""
        try:
            yield
        finally:
            while self._busy_devices:
                import torch

                torch.cuda.current_stream(self._busy_devices.pop()).synchronize()

    def _array_for(self, name: str, spec: TensorSpec) -> Bits:
        if name not in self._arrays or len(self._arrays[name]) != spec.nbytes:
            self._arrays[name] = np.empty(spec.nbytes, np.uint8)
        return self._arrays[name]

    def _tensors(self, tensor_specs: dict[str, TensorSpec]) -> Tensors:
        if not tensor_specs:
            raise ValueError("The model has no tensors to publish.")
        self._arrays = {name: array for name, array in self._arrays.items() if name in tensor_specs}
        own = {name: RawTensor.from_array(tensor_specs[name], array) for name, array in self._arrays.items()}
        return replace(Tensors.of(own), tensor_specs=tensor_specs)


def _torch_dtype(spec: TensorSpec) -> Any:
    import torch

    return getattr(torch, TORCH_NAMES[spec.dtype])


def _as_torch(data: Bits, spec: TensorSpec) -> "torch.Tensor":
    import torch

    return torch.frombuffer(data, dtype=_torch_dtype(spec))
