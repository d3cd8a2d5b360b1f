"""Sorts the tensors of `spec.model` into those that a swap writes, those that are fixed, and unused ones.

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
from rollout_fleet.plugin.worker.proof.interception import Weights
from rollout_fleet.plugin.worker.proof.load_map import LoadMap, build_load_map
from rollout_fleet.plugin.worker.staged import checksum_tensor
from rollout_fleet.protocol.engine import HEAD

log = logging.getLogger("vllm.rollout_fleet")


@dataclass(frozen=True)
class TensorRoles:
    """What one rank does with each tensor of `spec.model`."""

    load_map: LoadMap
    """Its required tensors are those that a swap writes."""
    fixed: dict[str, frozenset[str]]
    """The checksums that each fixed tensor may have."""
    destinations: Destinations


def find_tensor_roles(worker: Any, read: Callable[[], Weights]) -> TensorRoles:
    """Returns the roles of the tensors that `read` gives. The engine must still hold those weights."""
    model = worker.get_model()
    draft = _draft_from_same_checkpoint(worker)
    try:
        destinations = trace_loader(model, read())
        used_by_draft = _used_by_draft(draft, read()) if draft else set()
    except Exception:
        log.warning("Cannot tell which tensors are unused, so no sync may change one", exc_info=True)
        destinations = {}
        load_map = build_load_map(model, read())
        fixed = load_map.shapes.keys() - load_map.required - {HEAD}
    else:
        load_map, kv_scales = _map_swapped_tensors(model, read(), destinations)
        fixed = kv_scales | (used_by_draft - load_map.required)

    checksums = {}
    if fixed:  # which spares most models another pass over the checkpoint
        dtype = worker.model_config.dtype
        checksums = {name: _checksums(tensor, dtype) for name, tensor in read() if name in fixed}
    return TensorRoles(load_map, checksums, destinations)


def _map_swapped_tensors(
    model: torch.nn.Module, weights: Weights, destinations: Destinations
) -> tuple[LoadMap, set[str]]:
    """Returns the load map, and the KV scales that it leaves out."""
    deleted = _deleted_destinations(model, destinations)
    kv_scales = {name for name, parameters in deleted.items() if _are_in_attention(model, parameters)}
    load_map = build_load_map(model, weights, without=kv_scales)
    # The map misses the tensors that went into deleted parameters. If it compares nothing, it misses all.
    required = load_map.required | deleted.keys() if load_map.compared else destinations.keys()
    return replace(load_map, required=frozenset(required - kv_scales)), kv_scales


def _deleted_destinations(model: torch.nn.Module, destinations: Destinations) -> Destinations:
    """Returns the part of `destinations` that leads to parameters which vLLM deleted after loading."""
    tensors = (*model.named_buffers(remove_duplicate=False), *model.named_parameters(remove_duplicate=False))
    live = {name for name, _ in tensors}
    return {name: parameters - live for name, parameters in destinations.items() if parameters - live}


def _are_in_attention(model: torch.nn.Module, parameters: set[str]) -> bool:
    layers = (model.get_submodule(name.rpartition(".")[0]) for name in parameters)
    return any(map(is_deferred_attention_layer, layers))


def _draft_from_same_checkpoint(worker: Any) -> Any:
    """Returns the speculative draft model if it was loaded from `spec.model`, and None otherwise."""
    speculation = worker.vllm_config.speculative_config
    config = speculation and speculation.draft_model_config
    return worker.get_draft_model() if config and config.model == worker.model_config.model else None


def _used_by_draft(draft: Any, weights: Weights) -> set[str]:
    """Returns the tensors that the draft uses. vLLM replaces its embeddings and head by the model's own."""
    shared = set(_vocabulary_parameters(draft))
    destinations = trace_loader(draft, weights)
    return {name for name, parameters in destinations.items() if not parameters or parameters - shared}


def _vocabulary_parameters(model: torch.nn.Module) -> Iterator[str]:
    for prefix, layer in model.named_modules():
        if isinstance(layer, VocabParallelEmbedding):
            yield from (name for name, _ in layer.named_parameters(prefix))


def _checksums(tensor: torch.Tensor, engine_dtype: torch.dtype) -> frozenset[str]:
    """Returns the tensor's checksum in each dtype in which a trainer may hold it unchanged."""
    is_castable = tensor.is_floating_point() and tensor.element_size() > 1
    dtypes = {tensor.dtype, torch.float32, engine_dtype} if is_castable else {tensor.dtype}
    return frozenset(checksum_tensor(tensor.to(dtype)) for dtype in dtypes)
