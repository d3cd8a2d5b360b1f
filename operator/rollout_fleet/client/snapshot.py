"""Takes a copy of a trainer's weights, so that training can go on while they are written."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from rollout_fleet.protocol.engine import HEAD
from rollout_fleet.weights.names import plain_names
from rollout_fleet.weights.store import Contents
from rollout_fleet.weights.tensor import RawTensor

if TYPE_CHECKING:
    import torch

Weights: TypeAlias = "torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]"

_DTYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


def take_snapshot(model: Weights) -> Contents:
    state: Any = model.state_dict() if hasattr(model, "state_dict") else model
    if isinstance(state, str | bytes) or not isinstance(state, Iterable):
        raise TypeError(
            f"Give a torch module, a state dict or (name, tensor) pairs, not a {type(model).__name__}. "
            "To serve a folder in the weight store, apply a WeightSync that names it."
        )
    if isinstance(state, Mapping):
        state = _without_tied_head(plain_names(state.items())).items()
    snapshot = plain_names((name, _copy(name, tensor)) for name, tensor in state)
    if not snapshot:
        raise ValueError("The model has no tensors to publish.")
    describe = getattr(getattr(model, "config", None), "to_json_string", None)
    return Contents(snapshot, {"config.json": describe().encode()} if describe else {})


def _without_tied_head(state: dict[str, "torch.Tensor"]) -> dict[str, "torch.Tensor"]:
    """A head that is the very same memory as the embeddings need not be sent twice."""
    import torch

    head = state.get(HEAD)
    if type(head) not in (torch.Tensor, torch.nn.Parameter) or head is None or head.is_meta:
        return state
    rest = {name: tensor for name, tensor in state.items() if name != HEAD}
    twins = (tensor for tensor in rest.values() if type(tensor) is type(head) and tensor.shape == head.shape)
    return rest if any(twin.data_ptr() == head.data_ptr() for twin in twins) else state


def _copy(name: str, tensor: "torch.Tensor") -> RawTensor:
    import torch

    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, not a tensor.")
    if hasattr(tensor, "device_mesh") or tensor.is_meta:
        raise ValueError(f"Tensor {name} is sharded or has no data. Publish a full state dict from one rank.")
    dtype = _DTYPES.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None:
        raise ValueError(f"Tensor {name} has dtype {tensor.dtype}, which safetensors cannot hold.")
    copy = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return RawTensor.from_buffer(dtype, tuple(copy.shape), copy.reshape(-1).view(torch.uint8).numpy().data)
