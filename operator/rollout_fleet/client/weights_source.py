"""Whatever a trainer hands to `publish`, as named tensors or as a folder."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from rollout_fleet.client.adapter_source import Adapter, take_adapter
from rollout_fleet.protocol.adapters import is_adapter
from rollout_fleet.protocol.engine import HEAD
from rollout_fleet.weights.checkpoint import open_checkpoint
from rollout_fleet.weights.disk import DiskFolder
from rollout_fleet.weights.names import plain_names

if TYPE_CHECKING:
    from torch import Tensor, nn

T = TypeVar("T")

Weights: TypeAlias = (
    "nn.Module | Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | str | os.PathLike[str]"
)


class Source:
    def __init__(self, model: Weights, collective: bool | None = None, adapter: Adapter = False) -> None:
        """By default, it is collective if it has sharded tensors."""
        self.is_adapter = adapter is not False
        self.folder = Path(model) if isinstance(model, str | os.PathLike) else None
        if self.folder:
            found = open_checkpoint(DiskFolder(self.folder.expanduser()))  # a mistake shows at once
            if self.is_adapter and not is_adapter(found.start.forms):
                raise ValueError(f"{self.folder} holds a whole model. Give a folder with only the adapter.")
        state: Any = () if self.folder else model.state_dict() if hasattr(model, "state_dict") else model
        if isinstance(state, bytes) or not isinstance(state, Iterable):
            raise TypeError(
                "Give a torch module, a state dict, (name, tensor) pairs or a folder, "
                f"not a {type(model).__name__}."
            )
        describe = getattr(getattr(model, "config", None), "to_json_string", None)
        self.side_files = {"config.json": describe().encode()} if describe else {}
        if self.is_adapter and not self.folder:
            state, self.side_files = take_adapter(model, state, adapter)
        elif isinstance(state, Mapping):
            state = _without_tied_head(plain_names(state.items()))
        pairs = iter(state.items() if isinstance(state, Mapping) else state)
        seen = list(pairs if isinstance(state, Mapping) else itertools.islice(pairs, 1))
        self.is_collective = (
            any(is_sharded(tensor) for _, tensor in seen) if collective is None else collective
        )
        self.pairs: Iterable[tuple[str, Tensor]] = itertools.chain(seen, pairs)
        self.is_lazy = isinstance(state, Iterator)
        """If so, a tensor may be good only until the next is asked for."""

    def plain(self, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
        return plain_names(pairs, of_adapter=self.is_adapter)


def is_sharded(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def _without_tied_head(state: dict[str, Any]) -> dict[str, Any]:
    """A head that is the very same memory as the embeddings need not be sent twice."""
    import torch

    def memory(tensor: Any) -> tuple[int, object] | None:
        local = tensor.to_local() if is_sharded(tensor) else tensor
        is_plain = type(local) in (torch.Tensor, torch.nn.Parameter) and not local.is_meta
        return (local.untyped_storage()._cdata, (local.storage_offset(), tensor.shape)) if is_plain else None

    head = memory(state.get(HEAD))
    rest = {name: tensor for name, tensor in state.items() if name != HEAD}
    twins = (
        tensor for tensor in rest.values() if head and getattr(tensor, "shape", None) == state[HEAD].shape
    )
    return rest if any(memory(twin) == head for twin in twins) else state
