"""Sorts the tensors of `spec.model` into those that a swap writes, those that are fixed, and the idle rest.

A fixed tensor is one that the engine uses, but reads only when it starts. vLLM folds KV scales into its
attention layers, where CUDA graphs and the cached keys depend on them, and a draft model loads the
checkpoint's prediction head once. A version must leave such a tensor out, or have it unchanged.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from rollout_fleet.plugin.worker.proof.dry_run import Destinations, trace_loader
from rollout_fleet.plugin.worker.proof.load_map import LoadMap, Weights, survey
from rollout_fleet.plugin.worker.staged import checksum_tensor
from rollout_fleet.protocol.engine import HEAD

log = logging.getLogger("vllm.rollout_fleet")


@dataclass(frozen=True)
class Census:
    survey: LoadMap
    """Its required tensors are those that a swap writes."""
    fixed: dict[str, frozenset[str]]
    """The checksums of each fixed tensor, in the dtypes that a trainer may hold it in unchanged."""
    destinations: Destinations


def take_census(worker: Any, read: Callable[[], Weights]) -> Census:
    """`read` gives the tensors of `spec.model`, which the engine must still hold."""
    model, draft = worker.get_model(), _draft_from_same_checkpoint(worker)
    try:
        destinations = trace_loader(model, read())
        drafted = _used_by_draft(draft, read()) if draft else set()
    except Exception:
        log.warning("Cannot tell which tensors are idle, so no sync may change one", exc_info=True)
        destinations, known = {}, survey(model, read())
        fixed = known.shapes.keys() - known.required - {HEAD}
    else:
        deleted = _deleted_destinations(model, destinations)
        scales = {name for name, parameters in deleted.items() if _are_in_attention(model, parameters)}
        known = survey(model, read(), without=scales)
        # A survey misses what went into a deleted parameter, and one that compares nothing misses all.
        required = known.required | deleted.keys() if known.compared else destinations.keys()
        known = replace(known, required=frozenset(required - scales))
        fixed = scales | (drafted - known.required)
    weights = ((name, tensor) for name, tensor in read() if name in fixed) if fixed else ()
    checksums = {name: _checksums(tensor, worker.model_config.dtype) for name, tensor in weights}
    return Census(known, checksums, destinations)


def _deleted_destinations(model: torch.nn.Module, destinations: Destinations) -> Destinations:
    """Returns the tensors that went into parameters which vLLM deleted after loading, with those."""
    tensors = (*model.named_buffers(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    live = {name for name, _ in tensors}
    return {name: parameters - live for name, parameters in destinations.items() if parameters - live}


def _are_in_attention(model: torch.nn.Module, parameters: set[str]) -> bool:
    layers = (model.get_submodule(name.rpartition(".")[0]) for name in parameters)
    return any(map(is_deferred_attention_layer, layers))


def _draft_from_same_checkpoint(worker: Any) -> Any:
    speculation = worker.vllm_config.speculative_config
    config = speculation and speculation.draft_model_config
    return worker.get_draft_model() if config and config.model == worker.model_config.model else None


def _used_by_draft(draft: Any, weights: Weights) -> set[str]:
    """Leaves out the draft's embeddings and head, which vLLM replaces by those of the model itself."""
    shared = set(_vocabulary_parameters(draft))
    return {name for name, into in trace_loader(draft, weights).items() if not (into and into <= shared)}


def _vocabulary_parameters(model: torch.nn.Module) -> Iterator[str]:
    for prefix, layer in model.named_modules():
        if isinstance(layer, VocabParallelEmbedding):
            yield from (name for name, _ in layer.named_parameters(prefix))


def _checksums(tensor: torch.Tensor, engine_dtype: torch.dtype) -> frozenset[str]:
    is_castable = tensor.is_floating_point() and tensor.element_size() > 1
    dtypes = {tensor.dtype, torch.float32, engine_dtype} if is_castable else {tensor.dtype}
    return frozenset(checksum_tensor(tensor.to(dtype)) for dtype in dtypes)
