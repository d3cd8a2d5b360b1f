"""Notes what a direct transfer hands to a model's loader, since vLLM takes a part for the whole."""

from collections.abc import Iterator
from typing import Any

import torch

from rollout_fleet.plugin.proof import Survey, Weights
from rollout_fleet.protocol.experts import find_recipes


class Receipt:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._finite: dict[str, torch.Tensor] = {}
        """Left on the device, so that no tensor waits for its check."""
        load = model.load_weights
        model.load_weights = lambda weights: load(self._noted(weights))

    def close(self, known: Survey) -> str | None:
        """Returns what is wrong with all that was received, or None."""
        del self._model.load_weights
        recipes = find_recipes(known.required, self._shapes)
        shapes = self._shapes | {name: recipe.shape for name, recipe in recipes.items()}
        for name in sorted(known.required):
            if name not in shapes:
                return f"the trainer sent no tensor {name}"
            if shapes[name] != known.shapes[name]:
                return f"tensor {name} has shape {list(shapes[name])}, not {list(known.shapes[name])}"
        broken = (name for name, is_finite in self._finite.items() if not is_finite)
        return next((f"tensor {name} holds a NaN or an infinity" for name in broken), None)

    def _noted(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            self._shapes[name] = tuple(tensor.shape)
            if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
                self._finite[name] = torch.stack(tensor.aminmax()).isfinite().all()
            yield name, tensor
