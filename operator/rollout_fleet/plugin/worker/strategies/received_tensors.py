"""Checks what a direct transfer hands to a model's loader. vLLM itself would accept any part of a model."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from rollout_fleet.plugin.worker.proof.interception import Weights, named_tensors
from rollout_fleet.plugin.worker.proof.load_map import LoadMap
from rollout_fleet.plugin.worker.staged import checksum_tensor
from rollout_fleet.tensors.experts import find_recipes
from rollout_fleet.tensors.fixed import explain_change

_Backup = list[tuple[torch.Tensor, torch.Tensor]]
"""Live tensors, each with a copy of its values."""


class ReceivedTensors:
    """Watches `model.load_weights` from the moment it is made until `close`.

    `fixed` has the checksums of the tensors that may not change, which never reach the loader. `buffers` has
    the tensors that a trainer may leave out, each with the names of the parameters that hold it.
    """

    def __init__(
        self, model: Any, fixed: Mapping[str, Collection[str]], buffers: Mapping[str, Collection[str]]
    ) -> None:
        self._model = model
        self._fixed = fixed
        self._backups = _back_up(model, buffers)
        self._changed_fixed: set[str] = set()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._is_finite: dict[str, torch.Tensor] = {}
        """The results stay on the device until `close`, so that no tensor waits for its check."""
        load_weights = model.load_weights
        model.load_weights = lambda weights: load_weights(self._record(weights))

    def close(self, load_map: LoadMap) -> str | None:
        """Restores the buffers that did not come. Returns what is wrong with the transfer, or None."""
        del self._model.load_weights
        for name in self._backups.keys() - self._shapes.keys():
            for live, before in self._backups[name]:
                live.data.copy_(before)

        if self._changed_fixed:
            return f"tensor {explain_change(min(self._changed_fixed))}"
        return self._find_missing_or_misshapen(load_map) or self._find_not_finite()

    def _record(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in self._fixed:
                if checksum_tensor(tensor) not in self._fixed[name]:
                    self._changed_fixed.add(name)
                continue
            self._shapes[name] = tuple(tensor.shape)
            if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
                self._is_finite[name] = torch.stack(tensor.aminmax()).isfinite().all()
            yield name, tensor

    def _find_missing_or_misshapen(self, load_map: LoadMap) -> str | None:
        # Experts count as sent whether they came fused or one by one.
        recipes = find_recipes(load_map.required, self._shapes)
        shapes = self._shapes | {name: recipe.shape for name, recipe in recipes.items()}
        for name in sorted(load_map.required):
            if name not in shapes and name not in self._backups:
                return f"the trainer sent no tensor {name}"
            if name in shapes and shapes[name] != load_map.shapes[name]:
                return f"tensor {name} has shape {list(shapes[name])}, not {list(load_map.shapes[name])}"
        return None

    def _find_not_finite(self) -> str | None:
        for name, is_finite in self._is_finite.items():
            if not is_finite:
                return f"tensor {name} holds a NaN or an infinity"
        return None


def _back_up(model: torch.nn.Module, buffers: Mapping[str, Collection[str]]) -> dict[str, _Backup]:
    """Copies the buffers, since vLLM rebuilds each layer that gets any tensor and leaves the rest undefined.

    A buffer whose parameters are unknown, or were deleted after loading, gets no backup. It must be sent.
    """
    live = dict(named_tensors(model)) if buffers else {}
    return {
        name: [(live[parameter], live[parameter].detach().clone()) for parameter in parameters]
        for name, parameters in buffers.items()
        if parameters and all(parameter in live for parameter in parameters)
    }
