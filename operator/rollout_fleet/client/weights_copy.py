"""Takes a copy of a trainer's weights, so that training can go on while they are written."""

import importlib.util
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rollout_fleet.client.weights_source import Source, is_sharded
from rollout_fleet.protocol.dtypes import ITEM_BYTES, TORCH_NAMES, Bits, name_of
from rollout_fleet.weights.blocks import Block, Tensors, in_parallel, plan_runs
from rollout_fleet.weights.packing import read_folder
from rollout_fleet.weights.store import Contents
from rollout_fleet.weights.team import Team
from rollout_fleet.weights.tensor import Form, RawTensor

if TYPE_CHECKING:
    import torch

_CASTABLE = ("F64", "F32", "F16", "BF16")
_SMALL_BYTES = 2**20


class WeightsCopy:
    """Room for one version. It is filled again and again, since fresh memory costs more than the copy."""

    def __init__(self, dtypes: Mapping[str, str] | None = None) -> None:
        """Floating-point tensors are cast down to `dtypes`, as the engine would do on loading them."""
        self._dtypes = dtypes or {}
        self._arrays: dict[str, Bits] = {}

    def fill(self, source: Source, team: Team | None = None) -> Contents:
        """In a team, each rank keeps only its own runs."""
        if team and team.size > 1:
            forms = self._fill_together(source, team)
        elif source.folder:
            with read_folder(source.folder) as contents:
                return replace(contents, tensors=self._tensors(self._fill_from_files(contents.tensors)))
        else:
            forms = source.plain((name, self._fill_alone(source, name, each)) for name, each in source.pairs)
        return Contents(self._tensors(forms), source.side_files)

    def _fill_alone(self, source: Source, wrapped: str, tensor: "torch.Tensor") -> Form:
        (name,) = source.plain([(wrapped, tensor)])
        form = self._form(name, tensor)
        if is_sharded(tensor) and tensor.device_mesh.size() > 1:  # type: ignore[attr-defined]
            raise ValueError(f"Tensor {name} is sharded. Call begin() on all ranks, with the sharded model.")
        self._copy(name, form, _whole(tensor, form))
        return form

    def _fill_together(self, source: Source, team: Team) -> dict[str, Form]:
        def describe() -> tuple[dict[str, "torch.Tensor"], dict[str, Form]]:
            if source.folder:
                raise ValueError(
                    "The ranks of a collective run publish tensors. A folder takes a run of its own."
                )
            state = source.plain(
                (name, _lasting(name, each) if source.is_lazy else each) for name, each in source.pairs
            )
            return state, {name: self._form(name, tensor) for name, tensor in state.items()}

        state, forms = team.settle(describe)
        team.agree(forms, "tensors")
        own = {span.name for run in team.own(plan_runs(forms)) for span in run[0].spans}

        def gather() -> None:
            fault = None
            for name in sorted(state):
                whole = _whole(state[name], forms[name])
                try:
                    if name in own:
                        self._copy(name, forms[name], whole)
                except (MemoryError, RuntimeError) as error:
                    fault = error  # the other ranks are waiting for this one's next shard
            if fault:
                raise fault

        team.each(gather)
        return forms

    def _fill_from_files(self, stored: Tensors) -> dict[str, Form]:
        can_cast = importlib.util.find_spec("torch") is not None
        forms = {name: self._served(name, form) if can_cast else form for name, form in stored.forms.items()}
        rooms = {name: self._room(name, form) for name, form in forms.items()}

        def copy(block: Block) -> None:
            for (name, start, end), part in zip(block.spans, stored.read(block), strict=True):
                old, new = stored.forms[name], forms[name]
                room = rooms[name][start * new.width // old.width : end * new.width // old.width]
                if old == new:
                    room[:] = part
                elif len(part):
                    _as_torch(room, new).copy_(_as_torch(part.copy(), old))

        in_parallel(copy, itertools.chain(*stored.runs), stored.threads)
        return forms

    def _form(self, name: str, tensor: "torch.Tensor") -> Form:
        import torch

        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, not a tensor.")
        if tensor.is_meta:
            raise ValueError(f"Tensor {name} has no data.")
        dtype, shape = name_of(tensor.dtype), tuple(tensor.shape)
        if dtype is None:
            raise ValueError(f"Tensor {name} has dtype {tensor.dtype}, which safetensors cannot hold.")
        # torch counts a pair of packed four-bit values as one element.
        return self._served(name, Form(dtype, (*shape[:-1], 2 * shape[-1]) if dtype == "F4" else shape))

    def _served(self, name: str, form: Form) -> Form:
        served = self._dtypes.get(name)
        narrows = form.dtype in _CASTABLE and served in _CASTABLE and ITEM_BYTES[served] < form.width
        return Form(served, form.shape) if served and narrows else form

    def _copy(self, name: str, form: Form, tensor: "torch.Tensor") -> None:
        room = self._room(name, form)
        if len(room):
            _as_torch(room, form).view(tensor.shape).copy_(tensor)

    def _room(self, name: str, form: Form) -> Bits:
        if name not in self._arrays or len(self._arrays[name]) != form.nbytes:
            self._arrays[name] = np.empty(form.nbytes, np.uint8)
        return self._arrays[name]

    def _tensors(self, forms: dict[str, Form]) -> Tensors:
        if not forms:
            raise ValueError("The model has no tensors to publish.")
        self._arrays = {name: array for name, array in self._arrays.items() if name in forms}
        own = {name: RawTensor.from_array(forms[name], array) for name, array in self._arrays.items()}
        return replace(Tensors.of(own), forms=forms)


def _lasting(name: str, tensor: Any) -> Any:
    """Ranks must see all names before they share out the tensors, and a generator may reuse its memory."""
    import torch

    if is_sharded(tensor) or isinstance(tensor, torch.nn.Parameter) or not isinstance(tensor, torch.Tensor):
        return tensor
    if tensor.nbytes > _SMALL_BYTES:
        raise ValueError(
            f"Tensor {name} is neither sharded nor a parameter, so every rank would have to keep it. In "
            "a collective run, give the module or its state dict."
        )
    return tensor.clone()


def _whole(tensor: Any, form: Form) -> Any:
    """A shard is cast before it is gathered, so that less travels between the ranks."""
    tensor = tensor.detach()
    return tensor.to(_torch_dtype(form)).full_tensor() if is_sharded(tensor) else tensor


def _torch_dtype(form: Form) -> Any:
    import torch

    return getattr(torch, TORCH_NAMES[form.dtype])


def _as_torch(data: Bits, form: Form) -> "torch.Tensor":
    import torch

    return torch.frombuffer(data, dtype=_torch_dtype(form))
