"""Fills the one LoRA adapter of a rank, and proves that the kernels' buffers hold it."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights

from rollout_fleet.plugin.server.adapted import REQUEST
from rollout_fleet.plugin.worker.staged import StagedWeights
from rollout_fleet.tensors.adapters import ADAPTER_ID, SCALE, A, B, modules_of

_Pair = tuple[torch.Tensor, torch.Tensor]
"""A module's A, and its B times the scale."""


class AdapterSlot:
    """With no adapter in force it holds zeros."""

    def __init__(self, worker: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._worker = worker
        self._manager = worker.model_runner.lora_manager._adapter_manager
        self._dtype = worker.lora_config.lora_dtype
        self._pairs: dict[str, _Pair] = {}
        own = {name for _, parts in self._layers() for name in parts}
        mapper = getattr(worker.get_model(), "hf_to_vllm_mapper", None)
        rename = mapper.get_rename_mapper()._map_name if mapper else str
        renamed = {name: rename(name) or "" for name, shape in shapes.items() if len(shape) == 2}
        self.modules: dict[str, str] = {
            name.removesuffix(".weight"): module
            for name, weight in renamed.items()
            if (module := weight.removesuffix(".weight")) in own
        }
        """This rank's linear modules, from the checkpoint's name to vLLM's."""
        # vLLM drops its adapters on occasion, and then asks for them again.
        worker.model_runner.lora_manager._load_adapter = lambda _: self._build()

    def fill(self, staged: StagedWeights | None) -> str | None:
        """Returns what is wrong with the buffers afterwards, or None."""
        self._pairs = dict(self._read(staged)) if staged else {}
        self._worker.remove_lora(ADAPTER_ID)
        self._worker.add_lora(REQUEST)
        index = self._manager.lora_index_to_id.index(ADAPTER_ID)
        for layer, parts in self._layers():
            pairs = [self._pairs.get(name, (None, None)) for name in parts]
            a, b = _own_slices(layer, [a for a, _ in pairs], [b for _, b in pairs])
            for name, *expected, live_a, live_b in zip(
                parts, a, b, layer.lora_a_stacked, layer.lora_b_stacked, strict=True
            ):
                if not all(map(_holds, (live_a[index, 0], live_b[index, 0]), expected)):
                    return f"the adapter of {name} overflows {self._dtype}, or differs from the checkpoint"
        return None

    def _layers(self) -> Iterator[tuple[Any, list[str]]]:
        """Each linear layer, with the name of every module that is fused in it."""
        for name, layer in self._manager.modules.items():
            parts = self._manager.packed_modules.get(name, [name])
            if isinstance(layer, BaseLinearLayerWithLoRA) and len(parts) == layer.n_slices:
                yield layer, parts

    def _read(self, staged: StagedWeights) -> Iterator[tuple[str, _Pair]]:
        for name in self.modules.keys() & modules_of(staged.shapes):
            scaled = staged.tensor(name + B).float() * staged.tensor(name + SCALE).item()
            yield (
                self.modules[name],
                (staged.tensor(name + A).to(self._dtype, copy=True), scaled.to(self._dtype)),
            )

    def _build(self) -> Any:
        if not self._pairs:
            return self._manager.create_dummy_lora(ADAPTER_ID, 1, self._worker.get_model().embedding_modules)
        layers = {
            name: LoRALayerWeights(name, len(a), len(a), a, b, 1) for name, (a, b) in self._pairs.items()
        }
        return LoRAModel(ADAPTER_ID, max(len(a) for a, _ in self._pairs.values()), layers)


def _own_slices(layer: Any, a: list[Any], b: list[Any]) -> tuple[list[Any], list[Any]]:
    if layer.tp_size == 1 or all(each is None for each in a):
        return a, b
    if layer.n_slices == 1:
        return [layer.slice_lora_a(a[0])], [layer.slice_lora_b(b[0])]
    return layer.slice_lora_a(a), layer.slice_lora_b(b)


def _holds(live: torch.Tensor, values: torch.Tensor | None) -> bool:
    """A buffer has room for the highest rank, and the rest of it must be zero."""
    expected = torch.zeros_like(live)
    if values is not None:
        expected[: values.shape[0], : values.shape[1]] = values
    return torch.equal(live, expected) and bool(live.isfinite().all())
