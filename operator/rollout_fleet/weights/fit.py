"""Whether a checkpoint fits the model that an engine runs."""

from collections.abc import Collection, Mapping

from rollout_fleet.protocol.dtypes import Bits
from rollout_fleet.protocol.engine import HEAD, Layout
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.manifest import TensorRecord
from rollout_fleet.weights.tensor import Form, is_finite


def check_fit(tensors: Mapping[str, Form], layout: Layout) -> None:
    """vLLM reloads a checkpoint with missing tensors and says nothing, so names are checked here."""
    if missing := layout.required - tensors.keys():
        raise BadWeights(f"The checkpoint lacks {_some(missing)}.")
    if unknown := tensors.keys() - layout.shapes.keys() - ({HEAD} if layout.tied_head else set()):
        raise BadWeights(f"The checkpoint has {_some(unknown)}, which the fleet's model does not have.")
    for name in sorted(layout.required):
        if tensors[name].shape != layout.shapes[name]:
            raise BadWeights(
                f"Tensor {name} has shape {list(tensors[name].shape)}, "
                f"but the fleet's model has {list(layout.shapes[name])}."
            )
        if tensors[name].is_floating != (name in layout.floating):
            kind = "floating-point values" if name in layout.floating else "integers"
            raise BadWeights(
                f"Tensor {name} has dtype {tensors[name].dtype}, but the fleet's model has {kind}."
            )


def check_finite(name: str, form: Form, data: Bits, layout: Layout) -> None:
    if name in layout.required and not is_finite(form.dtype, data):
        raise BadWeights(f"Tensor {name} holds a NaN or an infinity.")


def check_tied_head(records: Mapping[str, TensorRecord], layout: Layout) -> None:
    """An engine with tied embeddings ignores the head, so a head trained on its own would be lost."""
    if not layout.tied_head or HEAD not in records or HEAD in layout.required:
        return
    if not any(records[name] == records[HEAD] for name in layout.required):
        raise BadWeights(f"The fleet's model ties {HEAD} to its embeddings, but here the two differ.")


def _some(names: Collection[str]) -> str:
    return f"tensor {min(names)}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
