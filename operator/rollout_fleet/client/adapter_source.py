"""Takes the LoRA adapter out of a PEFT model, or out of its tensors."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import msgspec

from rollout_fleet.weights.peft import CONFIG_NAME, AdapterConfig, adapter_tensors


class _PeftConfig(Protocol):
    def to_dict(self) -> Mapping[str, Any]: ...


Adapter: TypeAlias = bool | _PeftConfig | Mapping[str, Any]
"""True for a PEFT model. Bare tensors do not tell their scale, so for those it is the `LoraConfig`."""


def take_adapter(
    model: Any, state: Mapping[str, Any] | Iterable[tuple[str, Any]], adapter: Adapter
) -> tuple[dict[str, Any], dict[str, bytes]]:
    """Returns the version's tensors and side files."""
    import torch

    active, given = _find_config(model) if isinstance(adapter, bool) else (None, adapter)
    if not (isinstance(given, Mapping) or hasattr(given, "to_dict")):
        raise TypeError(f"adapter must be True or a LoraConfig, not a {type(given).__name__}.")
    fields = given if isinstance(given, Mapping) else given.to_dict()
    text = msgspec.json.encode(dict(fields), enc_hook=str, order="deterministic")
    config = AdapterConfig.read(text, "The adapter's configuration")
    # A generator may reuse a tensor's memory for the next.
    own = state.items() if isinstance(state, Mapping) else ((n, t.clone()) for n, t in state if ".lora_" in n)
    tensors = adapter_tensors(own, active)
    scales = config.scales({name: tuple(tensor.shape) for name, tensor in tensors.items()})
    tensors |= {
        name: torch.tensor([scale], dtype=torch.float64, device="cpu") for name, scale in scales.items()
    }
    return tensors, {CONFIG_NAME: text}


def _find_config(model: Any) -> tuple[str, Any]:
    while not hasattr(model, "peft_config") and hasattr(model, "module"):
        model = model.module
    if not getattr(model, "peft_config", None):
        raise ValueError(
            "adapter=True takes a PEFT model. With bare tensors, pass their LoraConfig as adapter."
        )
    active = model.active_adapters
    active = list(active() if callable(active) else active)
    if len(active) != 1:
        raise ValueError(f"The model has {len(active)} active adapters, and a version is exactly one.")
    trained = (name for name, each in model.named_parameters() if each.requires_grad and ".lora_" not in name)
    if name := next(trained, None):
        raise ValueError(f"{name} is trained too, and an adapter would leave it out. Freeze it, or merge.")
    return active[0], model.peft_config[active[0]]
