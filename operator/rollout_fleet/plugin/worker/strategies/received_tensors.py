"""Notes what a direct transfer hands to a model's loader, since vLLM takes a part for the whole."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from rollout_fleet.plugin.worker.proof.load_map import LoadMap, Weights
from rollout_fleet.plugin.worker.staged import checksum_tensor
from rollout_fleet.tensors.experts import find_recipes
from rollout_fleet.tensors.fixed import explain_change


class ReceivedTensors:
    """`fixed` has the checksums of the tensors that may not change, which never reach the loader.

    `buffers` has the tensors that a trainer may leave out, each with the parameters that hold it. One whose
    parameters are not known, or were deleted after loading, cannot be put back, and so must come.
    """

    def __init__(
        self, model: Any, fixed: Mapping[str, Collection[str]], buffers: Mapping[str, Collection[str]]
    ) -> None:
        self._model = model
        self._fixed = fixed
        self._changed: set[str] = set()
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._finite: dict[str, torch.Tensor] = {}
        """Left on the device, so that no tensor waits for its check."""
        live = dict((*model.named_buffers(), *model.named_parameters())) if buffers else {}
        self._kept = {
            name: [(live[each], live[each].detach().clone()) for each in parameters]
            for name, parameters in buffers.items()
            if parameters and all(each in live for each in parameters)
        }
        """vLLM rebuilds each layer that gets any tensor, and leaves the rest of that layer uninitialised."""
        load = model.load_weights
        model.load_weights = lambda weights: load(self._noted(weights))

    def close(self, known: LoadMap) -> str | None:
        """Puts back the buffers that did not come. Returns what is wrong with all that did, or None."""
        del self._model.load_weights
        for name in self._kept.keys() - self._shapes.keys():
            for live, before in self._kept[name]:
                live.data.copy_(before)
        if self._changed:
            return f"tensor {explain_change(min(self._changed))}"
        recipes = find_recipes(known.required, self._shapes)
        shapes = self._shapes | {name: recipe.shape for name, recipe in recipes.items()}
        for name in sorted(known.required):
            if name not in shapes and name not in self._kept:
                return f"the trainer sent no tensor {name}"
            if name in shapes and shapes[name] != known.shapes[name]:
                return f"tensor {name} has shape {list(shapes[name])}, not {list(known.shapes[name])}"
        broken = (name for name, is_finite in self._finite.items() if not is_finite)
        return next((f"tensor {name} holds a NaN or an infinity" for name in broken), None)

    def _noted(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            if name in self._fixed:
                if checksum_tensor(tensor) not in self._fixed[name]:
                    self._changed.add(name)
                continue
            self._shapes[name] = tuple(tensor.shape)
            if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
                self._finite[name] = torch.stack(tensor.aminmax()).isfinite().all()
            yield name, tensor
