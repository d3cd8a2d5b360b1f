"""`ApplyMethod.ADAPTER`: a version is a LoRA adapter, which is written into the rank's one adapter slot."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights

from rollout_fleet.plugin.server.adapted import LORA_REQUEST
from rollout_fleet.plugin.worker.staged import StagedWeights
from rollout_fleet.tensors.adapters import ADAPTER_ID, SCALE, A, B, modules_of

_Matrices = tuple[torch.Tensor, torch.Tensor]
"""A module's matrix A, and its matrix B times the scale."""


class Adapter:
    """Fills the slot, and proves that the kernels' buffers hold what it was given.

    Every request for the policy runs under the slot, so it holds zeros while the version is no adapter.
    """

    def __init__(self, worker: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._worker = worker
        self._manager = worker.model_runner.lora_manager._adapter_manager
        self._dtype = worker.lora_config.lora_dtype
        self._matrices: dict[str, _Matrices] = {}
        self.modules = self._find_modules(shapes)
        """Maps the checkpoint's name for each of this rank's linear modules to vLLM's name."""
        # vLLM drops its adapters on occasion, and would then read them from their folders again.
        worker.model_runner.lora_manager._load_adapter = lambda _request: self._build_lora_model()

    def load(self, staged: StagedWeights) -> str | None:
        names = self.modules.keys() & modules_of(staged.shapes)
        return self._write({self.modules[name]: self._read(staged, name) for name in names})

    def clear(self) -> str | None:
        return self._write({})

    def _read(self, staged: StagedWeights, module: str) -> _Matrices:
        scaled_b = staged.tensor(module + B).float() * staged.tensor(module + SCALE).item()
        return staged.tensor(module + A).to(self._dtype, copy=True), scaled_b.to(self._dtype)

    def _write(self, matrices: dict[str, _Matrices]) -> str | None:
        self._matrices = matrices
        self._worker.remove_lora(ADAPTER_ID)
        self._worker.add_lora(LORA_REQUEST)  # which calls `_build_lora_model`
        return self._find_mismatch()

    def _build_lora_model(self) -> Any:
        if not self._matrices:
            return self._manager.create_dummy_lora(ADAPTER_ID, 1, self._worker.get_model().embedding_modules)
        # B has been scaled already, so alpha equals the rank and vLLM's own scale is 1.
        layers = {
            name: LoRALayerWeights(name, len(a), len(a), a, b, 1) for name, (a, b) in self._matrices.items()
        }
        highest_rank = max(len(a) for a, _ in self._matrices.values())
        return LoRAModel(ADAPTER_ID, highest_rank, layers)

    def _find_mismatch(self) -> str | None:
        slot = self._manager.lora_index_to_id.index(ADAPTER_ID)
        for layer, modules in self._linear_layers():
            whole = [self._matrices.get(name, (None, None)) for name in modules]
            own_a, own_b = _own_shards(layer, [a for a, _ in whole], [b for _, b in whole])
            buffers = zip(modules, own_a, own_b, layer.lora_a_stacked, layer.lora_b_stacked, strict=True)
            for name, a, b, live_a, live_b in buffers:
                if not (_holds(live_a[slot, 0], a) and _holds(live_b[slot, 0], b)):
                    return f"the adapter of {name} overflows {self._dtype}, or differs from the checkpoint"
        return None

    def _find_modules(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
        own_modules = {name for _, modules in self._linear_layers() for name in modules}
        mapper = getattr(self._worker.get_model(), "hf_to_vllm_mapper", None)
        rename = mapper.get_rename_mapper()._map_name if mapper else str

        found = {}
        for name in (name for name, shape in shapes.items() if len(shape) == 2):
            module = (rename(name) or "").removesuffix(".weight")
            if module in own_modules:
                found[name.removesuffix(".weight")] = module
        return found

    def _linear_layers(self) -> Iterator[tuple[Any, list[str]]]:
        """Yields each linear layer, with the names of the modules that are fused in it."""
        for name, layer in self._manager.modules.items():
            modules = self._manager.packed_modules.get(name, [name])
            if isinstance(layer, BaseLinearLayerWithLoRA) and len(modules) == layer.n_slices:
                yield layer, modules


def _own_shards(layer: Any, a: list[Any], b: list[Any]) -> tuple[list[Any], list[Any]]:
    """Returns this rank's shards of a layer's matrices, which come as one A and one B for each module."""
    if layer.tp_size == 1 or all(matrix is None for matrix in a):
        return a, b
    if layer.n_slices == 1:
        return [layer.slice_lora_a(a[0])], [layer.slice_lora_b(b[0])]
    return layer.slice_lora_a(a), layer.slice_lora_b(b)


def _holds(live: torch.Tensor, values: torch.Tensor | None) -> bool:
    """Returns whether a buffer, which has room for the highest rank, holds these values and else zeros."""
    expected = torch.zeros_like(live)
    if values is not None:
        expected[: values.shape[0], : values.shape[1]] = values
    return torch.equal(live, expected) and bool(live.isfinite().all())
