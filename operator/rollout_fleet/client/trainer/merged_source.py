"""Takes the whole model out of a PEFT model whose adapter has been merged into it."""

from collections.abc import Mapping
from typing import Any

from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.names import plain_name


def take_merged(model: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the tensors that `merge_and_unload()` would leave, and leaves the model as it is."""
    children = {
        plain_name(name): child
        for name, module in model.named_modules()
        if (child := _child_in_use(name, module))
    }
    merged = {}
    for name, tensor in state.items():
        if unwrapped := _unwrap(plain_name(name), children):
            merged[unwrapped] = tensor
    return merged


def _child_in_use(name: str, module: Any) -> str | None:
    """Returns the path to the child that alone computes a PEFT wrapper's output, if `module` is one."""
    children, fields = module._modules, vars(module)
    if "merged_adapters" in fields:
        present = {
            adapter
            for part in module.adapter_layer_names
            for adapter in getattr(module, part).keys()  # noqa: SIM118
        }
        unmerged = (present & set(module.active_adapters)) - set(module.merged_adapters)
        if module.disable_adapters or unmerged:
            raise BadWeights(
                f"The adapter of {plain_name(name)} is not merged, so the model's own weights leave it out. "
                "Publish between model.merge_adapter() and model.unmerge_adapter(), or publish the adapter "
                "alone with adapter=True."
            )
        return "base_layer"
    if "token_adapter" in children and "_adapters" in fields:
        return "token_adapter"
    if "modules_to_save" in children:
        active = (
            f"modules_to_save.{each}" for each in module.active_adapters if each in module.modules_to_save
        )
        return next(active, "original_module")
    return None


def _unwrap(name: str, children: Mapping[str, str]) -> str | None:
    """Returns the name without PEFT's wrappers, or None for a tensor that the model does not compute with."""
    path, kept, rest = "", [], name
    while rest:
        if child := children.get(path):
            if not rest.startswith(f"{child}."):
                return None
            path, rest = f"{path}.{child}", rest.removeprefix(f"{child}.")
        else:
            part, _, rest = rest.partition(".")
            path = f"{path}.{part}" if path else part
            kept.append(part)
    return ".".join(kept)
