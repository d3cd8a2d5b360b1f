"""Finds out what a model's loader did with each tensor at the cold start, and writes nothing.

After loading, vLLM deletes some parameters and reshapes others, so the live model does not show this. But
vLLM remembers each layer as it was built, for its own reload, and the dry run puts that back for a moment.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.model_executor.model_loader.reload import layerwise

from rollout_fleet.plugin.worker.proof.interception import Weights, is_write, named_tensors, operands

Destinations = dict[str, set[str]]
"""Maps each tensor that a loader reads to the parameters and buffers that it is copied into."""


def trace_loader(model: Any, weights: Weights) -> Destinations:
    """Returns where the model's loader puts each of these tensors."""
    with _as_built(model), torch.no_grad():
        trace = _Trace(model)
        with trace:
            model.load_weights(trace.track(weights))
        return trace.destinations


class _Trace(TorchDispatchMode):
    """While it is entered, each write to a parameter is recorded and skipped."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parameter_at = {_storage(tensor): name for name, tensor in named_tensors(model)}
        self._tensor_at: dict[int, str] = {}
        self.destinations: Destinations = {}

    def track(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            self._tensor_at[tensor.untyped_storage().data_ptr()] = name
            yield name, tensor

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        destination = self._parameter_at.get(_storage(args[0])) if is_write(func, args) else None
        for tensor in operands(func, args):
            if not tensor.is_meta and (name := self._tensor_at.get(tensor.untyped_storage().data_ptr())):
                parameters = self.destinations.setdefault(name, set())
                if destination:
                    parameters.add(destination)
        return args[0] if destination else func(*args, **(kwargs or {}))


def _storage(tensor: torch.Tensor) -> int:
    """Identifies a tensor's storage even on the meta device, where it has no address."""
    return int(tensor.untyped_storage()._cdata)


@contextmanager
def _as_built(model: torch.nn.Module) -> Iterator[None]:
    """Gives each layer the parameters that it had before loading, on the meta device."""
    live = [(layer, dict(vars(layer))) for layer in model.modules()]
    try:
        for layer, _ in live:
            for registry in ("_parameters", "_buffers", "_non_persistent_buffers_set"):
                vars(layer)[registry] = vars(layer)[registry].copy()
            layerwise.restore_layer_on_meta(layer, layerwise.get_layerwise_info(layer))
            for parameter in layer.parameters(recurse=False):
                if parameter.is_meta and hasattr(parameter, "weight_loader"):
                    # Under online quantization it is wrapped in one that does nothing between loads.
                    parameter.weight_loader = layerwise._get_original_loader(parameter)
        yield
    finally:
        for layer, attributes in live:
            vars(layer).clear()
            vars(layer).update(attributes)
