"""Proves that a rank's live parameters hold a checkpoint.

Only the model's own loader knows where each element goes once layers are fused, sharded and tied. So the
proof runs that loader again with its writes intercepted: each one becomes a comparison of what it would
write with what is there.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rollout_fleet.plugin.worker.strategies.in_place import Placement, as_bits

log = logging.getLogger("vllm.rollout_fleet")

_FINGERPRINT_ELEMENTS = 2**22

Weights = Iterable[tuple[str, torch.Tensor]]


def _storage(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_meta else tensor.untyped_storage().data_ptr()


def operands(func: Any, args: Any) -> Iterator[torch.Tensor]:
    """Yields the tensors whose values an operation uses. Taking a view uses none."""
    for argument in () if func.is_view else args:
        items = argument if isinstance(argument, list | tuple) else (argument,)
        yield from (item for item in items if isinstance(item, torch.Tensor))


class _ParameterWrites(TorchDispatchMode):
    """Counts the elements that are copied into each of a model's parameters and buffers."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        tensors = [*model.named_buffers(), *model.named_parameters()]
        self._names = {_storage(tensor): name for name, tensor in tensors if tensor.numel()}
        self.copied: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._observe(func, args)
        writes = func._schema.is_mutable and isinstance(args[0], torch.Tensor)
        name = self._names.get(_storage(args[0])) if writes else None
        if name is None:
            return func(*args, **(kwargs or {}))
        if func is torch.ops.aten.copy_.default:
            self.copied[name] += args[0].numel()
        return self._write(name, func, args, kwargs or {})

    def _observe(self, func: Any, args: Any) -> None:
        """Sees every operation."""

    def _write(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)


class _Comparison(_ParameterWrites):
    """Compares in place of writing, and notes which of the checkpoint's tensors the loader reads."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__(model)
        self._sources: dict[int, str] = {}
        self._starts: dict[str, int] = {}
        self.placements: list[Placement | None] = []
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.floating: set[str] = set()
        self.dtypes: dict[str, tuple[str, torch.dtype]] = {}
        self.read: set[str] = set()
        self.faults: dict[str, str] = {}

    def track(self, weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in weights:
            self._sources[_storage(tensor)] = name
            if tensor.is_contiguous():
                self._starts[name] = int(tensor.storage_offset())
            self.shapes[name] = tuple(tensor.shape)
            if tensor.is_floating_point():
                self.floating.add(name)
            yield name, tensor

    def _observe(self, func: Any, args: Any) -> None:
        for tensor in operands(func, args):
            if _storage(tensor) in self._sources:
                self.read.add(self._sources[_storage(tensor)])

    def _write(self, name: str, func: Any, args: Any, kwargs: Any) -> Any:
        if func is torch.ops.aten.copy_.default:
            live, source = args[:2]
            self.placements.append(self._place(name, live, source))
            if _storage(source) in self._sources:
                self.dtypes[self._sources[_storage(source)]] = name, live.dtype
            expected = source.to(live.device, live.dtype).expand_as(live)
            if not torch.equal(as_bits(live), as_bits(expected)):
                self.faults[name] = "differs from the checkpoint"
            elif live.dtype == torch.float16 != source.dtype and live.isinf().any():
                self.faults[name] = "overflows float16"
        return args[0]

    def _place(self, parameter: str, live: torch.Tensor, source: torch.Tensor) -> Placement | None:
        """None unless the loader copies a plain view of one of the checkpoint's tensors."""
        name = self._sources.get(_storage(source), "")
        if name not in self._starts or source.shape != live.shape or not live.is_contiguous():
            return None
        return Placement(
            parameter, live.detach(), name, int(source.storage_offset()) - self._starts[name], source.stride()
        )


@dataclass(frozen=True)
class LoadMap:
    """What the loader does with the base checkpoint, learned while the engine is known to hold it."""

    shapes: dict[str, tuple[int, ...]]
    floating: frozenset[str]
    required: frozenset[str]
    compared: dict[str, int]
    """Parameters that hold the checkpoint's values as loaded, with the number of elements in each."""
    transformed: frozenset[str]
    """Parameters that vLLM quantizes or shuffles after loading, so that values cannot be compared."""
    placements: tuple[Placement, ...] = ()
    """Where every element goes, if that is known for all. vLLM's cold start has borne each one out."""
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    """Of the compared parameter that each of the checkpoint's tensors is copied into."""


def survey(model: torch.nn.Module, base: Weights, without: Collection[str] = ()) -> LoadMap:
    """The tensors in `without` are measured, but not handed to the loader."""
    comparison = _Comparison(model)
    weights = ((name, tensor) for name, tensor in comparison.track(base) if name not in without)
    try:
        with comparison:
            _run_loader(model, weights)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
        log.warning("The parameters no longer fit their loader, so none can be compared", exc_info=True)
        for _ in weights:
            pass
        everything = frozenset(name for name, parameter in model.named_parameters() if parameter.numel())
        return LoadMap(
            comparison.shapes, frozenset(comparison.floating), frozenset(comparison.shapes), {}, everything
        )
    compared = {name: count for name, count in comparison.copied.items() if name not in comparison.faults}
    placements = tuple(filter(None, comparison.placements))
    is_mapped = len(placements) == len(comparison.placements) and not comparison.faults
    return LoadMap(
        shapes=comparison.shapes,
        floating=frozenset(comparison.floating),
        required=frozenset(comparison.read),
        compared=compared,
        transformed=frozenset(comparison.faults),
        placements=placements if is_mapped else (),
        dtypes={
            name: dtype for name, (parameter, dtype) in comparison.dtypes.items() if parameter in compared
        },
    )


def reload_and_prove(
    model: torch.nn.Module, known: LoadMap, weights: Callable[[], Weights], reload: Callable[[Weights], None]
) -> str | None:
    """Returns what is wrong with the parameters afterwards, or None if they are proven."""
    if known.transformed:
        writes = _ParameterWrites(model)
        with writes:
            reload(weights())
        if skipped := known.transformed - writes.copied.keys():
            return f"parameter {min(skipped)} was not rewritten"
    else:
        reload(weights())
    return compare(model, known, weights()) if known.compared else None


@torch.no_grad()
def fingerprints(model: torch.nn.Module, names: Collection[str]) -> dict[str, list[int]]:
    """They depend on where each value lies, and are taken on the parameter's own device."""
    found = {}
    for name, tensor in (*model.named_buffers(), *model.named_parameters()):
        if name in names:
            chunks = as_bits(tensor.detach().reshape(-1)).split(_FINGERPRINT_ELEMENTS)
            places = torch.arange(1, len(chunks[0]) + 1, device=tensor.device)
            weights = (places * places * 0x9E3779B1) | 1
            found[name] = [int((chunk * weights[: len(chunk)]).sum()) for chunk in chunks]
    return found


def compare(model: torch.nn.Module, known: LoadMap, weights: Weights) -> str | None:
    comparison = _Comparison(model)
    with comparison:
        _run_loader(model, weights)
    for name, elements in known.compared.items():
        if name in comparison.faults:
            return f"parameter {name} {comparison.faults[name]}"
        if comparison.copied[name] != elements:
            return f"the checkpoint covers {comparison.copied[name]} of {elements} elements of {name}"
    return None


def _run_loader(model: Any, weights: Weights) -> None:
    with torch.no_grad():
        model.load_weights(weights)
