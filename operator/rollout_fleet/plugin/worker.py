"""The methods that the agent calls on every rank, through vLLM's `/collective_rpc`."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from safetensors import safe_open
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

from rollout_fleet.plugin.proof import Survey, Weights, reload_and_prove, survey
from rollout_fleet.plugin.startup_failure import StartupFailureHandler
from rollout_fleet.protocol.engine import BASE_DIGEST, FAILURE_FILE_VARIABLE, HEAD, Layout, RankReply

log = logging.getLogger("vllm.rollout_fleet")

# vLLM imports this module just before it loads the model, and offers no later hook on that path.
_startup = StartupFailureHandler(Path(os.environ.get(FAILURE_FILE_VARIABLE, os.devnull)))
logging.getLogger("vllm").addHandler(_startup)


class FleetWorker:
    """vLLM mixes this class into its worker, so every name here has a prefix."""

    _fleet_survey: Survey | None = None
    _fleet_holds: str | None = BASE_DIGEST

    def fleet_describe(self, call_id: str) -> object:
        return _as_value(call_id, partial(_describe, self, call_id))

    def fleet_load(self, call_id: str, digest: str, path: str) -> object:
        return _as_value(call_id, partial(_load, self, call_id, digest, path))


def _as_value(call_id: str, call: Callable[[], RankReply]) -> object:
    try:
        reply = call()
    except Exception as error:
        log.exception("A call from the agent failed")
        reply = RankReply(call_id, error=f"{type(error).__name__}: {error}")
    return msgspec.to_builtins(reply)


def _describe(worker: Any, call_id: str) -> RankReply:
    _startup.started()
    known = _surveyed(worker)
    model = worker.get_model()
    # Such a kernel keeps a packed copy of its own, which a reload reports as done and never touches.
    emptied = [
        name for name, weight in model.named_parameters() if name.endswith("weight") and not weight.numel()
    ]
    # vLLM clears this flag if the base checkpoint ships a head, and then still ties the parameters.
    is_tied = bool(getattr(worker.model_config.hf_text_config, "tie_word_embeddings", False))
    layout = Layout(
        shapes=known.shapes,
        required=known.required,
        floating=known.floating,
        tied_head=is_tied or (HEAD in known.shapes and HEAD not in known.required),
        unprovable=f"its kernels keep {emptied[0]} outside the model's parameters" if emptied else None,
    )
    return RankReply(call_id, holds=worker._fleet_holds, layout=layout)


def _load(worker: Any, call_id: str, digest: str, path: str) -> RankReply:
    known = _surveyed(worker)
    weights = (
        partial(_base_weights, worker) if digest == BASE_DIGEST else partial(_staged_weights, path, known)
    )
    worker._fleet_holds = None
    with set_current_vllm_config(worker.vllm_config):
        mismatch = reload_and_prove(worker.get_model(), known, weights, worker.reload_weights)
    if mismatch is None:
        worker._fleet_holds = digest
    return RankReply(call_id, holds=worker._fleet_holds, mismatch=mismatch)


def _surveyed(worker: Any) -> Survey:
    """Runs before the first load, while the parameters are those of vLLM's own cold start."""
    known: Survey | None = worker._fleet_survey
    if known is None:
        with set_current_vllm_config(worker.vllm_config):
            known = worker._fleet_survey = survey(worker.get_model(), _base_weights(worker))
        log.info(
            "Each swap compares %d parameters bit for bit, and checks that %d more are rewritten",
            len(known.compared),
            len(known.transformed),
        )
    return known


def _base_weights(worker: Any) -> Weights:
    loader = get_model_loader(worker.load_config)
    if not hasattr(loader, "get_all_weights"):
        raise ValueError(
            f"vLLM cannot reload with --load-format {worker.load_config.load_format}. Remove it."
        )
    weights: Weights = loader.get_all_weights(worker.model_config, worker.get_model())
    return weights


def _staged_weights(path: str, known: Survey) -> Weights:
    with safe_open(path, framework="pt") as file:
        # Sorted names keep each layer's tensors together, so that vLLM buffers one layer at a time.
        for name in sorted(known.required):
            yield name, file.get_tensor(name)
