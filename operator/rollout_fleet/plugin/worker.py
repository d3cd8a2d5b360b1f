"""The methods that the agent calls on every rank, through vLLM's `/collective_rpc`."""

import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

from rollout_fleet.plugin.in_place import Edit, apply_edits
from rollout_fleet.plugin.jobs import Audit, Job, Preparation
from rollout_fleet.plugin.proof import Survey, Weights, reload_and_prove, survey
from rollout_fleet.plugin.staged import StagedWeights
from rollout_fleet.plugin.startup_failure import StartupFailureHandler
from rollout_fleet.protocol.dtypes import name_of
from rollout_fleet.protocol.engine import BASE_DIGEST, FAILURE_FILE_VARIABLE, HEAD, Layout, RankReply

log = logging.getLogger("vllm.rollout_fleet")

_IN_PLACE_MODELS = ("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
"""Known to derive nothing from their parameters, which a write in place would leave stale."""

# vLLM imports this module just before it loads the model, and offers no later hook on that path.
_startup = StartupFailureHandler(Path(os.environ.get(FAILURE_FILE_VARIABLE, os.devnull)))
logging.getLogger("vllm").addHandler(_startup)


class FleetWorker:
    """vLLM mixes this class into its worker, so every name here has a prefix."""

    _fleet_survey: Survey | None = None
    _fleet_holds: str | None = BASE_DIGEST
    _fleet_job: Job | None = None
    _fleet_audited = 0
    _fleet_undo: tuple[str | None, list[Edit]] | None = None
    """The digest that was held before the last swap in place, and that swap's edits."""

    def fleet_describe(self, call_id: str) -> object:
        return _as_value(call_id, partial(_describe, self, call_id))

    def fleet_prepare(self, call_id: str, job: str, digest: str, path: str) -> object:
        return _as_value(call_id, partial(_prepare, self, call_id, job, digest, path))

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
    is_plain = type(model).__name__ in _IN_PLACE_MODELS and worker.model_config.quantization is None
    # A tied head is never read, but it must be cast as the embeddings are to stay equal to them.
    dtypes = ({HEAD: worker.model_config.dtype} if is_tied and known.dtypes else {}) | known.dtypes
    layout = Layout(
        shapes=known.shapes,
        required=known.required,
        floating=known.floating,
        tied_head=is_tied or (HEAD in known.shapes and HEAD not in known.required),
        unprovable=f"its kernels keep {emptied[0]} outside the model's parameters" if emptied else None,
        in_place=is_plain and bool(known.placements) and not emptied,
        dtypes={name: spelled for name, dtype in dtypes.items() if (spelled := name_of(dtype))},
        slots=worker.scheduler_config.max_num_seqs,
    )
    return RankReply(call_id, holds=worker._fleet_holds, layout=layout)


def _prepare(worker: Any, call_id: str, job: str, digest: str, path: str) -> RankReply:
    """Is called with one `job` until that has finished. For the weights that are held, it is an audit."""
    if worker._fleet_job is None or worker._fleet_job.name != job:
        _end_job(worker)
        placements, held = _surveyed(worker).placements, worker._fleet_holds
        worker._fleet_undo = None
        worker._fleet_job = (
            Audit(job, placements, path, worker._fleet_audited)
            if digest == held
            else Preparation(job, placements, path, digest, held)
        )
    running: Job = worker._fleet_job
    if running.is_running:
        return RankReply(call_id, preparing=True)
    if running.drift:
        worker._fleet_holds = None
    return RankReply(call_id, mismatch=running.drift, unchecked=running.error)


def _load(worker: Any, call_id: str, digest: str, path: str) -> RankReply:
    known, job, before = _surveyed(worker), _end_job(worker), worker._fleet_holds
    undo, worker._fleet_undo, worker._fleet_holds = worker._fleet_undo, None, None
    edits = job.edits if isinstance(job, Preparation) and job.digest == digest else None
    if edits is not None:
        worker._fleet_undo = before, edits
        mismatch = apply_edits(edits)
    elif undo and undo[0] == digest and not apply_edits(edits := [edit.undone() for edit in undo[1]]):
        mismatch = None
    else:
        edits, mismatch = None, _reload(worker, known, digest, path)
    if mismatch is None:
        worker._fleet_holds = digest
    return RankReply(call_id, holds=worker._fleet_holds, in_place=edits is not None, mismatch=mismatch)


def _reload(worker: Any, known: Survey, digest: str, path: str) -> str | None:
    is_base = digest == BASE_DIGEST
    weights = partial(_base_weights, worker) if is_base else partial(_staged_weights, path, known)
    with set_current_vllm_config(worker.vllm_config):
        return reload_and_prove(worker.get_model(), known, weights, worker.reload_weights)


def _end_job(worker: Any) -> Job | None:
    job: Job | None = worker._fleet_job
    worker._fleet_job = None
    if job:
        job.stop()
    if isinstance(job, Audit):
        worker._fleet_audited = job.reached
    return job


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
    staged = StagedWeights(path)
    # Sorted names keep each layer's tensors together, so that vLLM buffers one layer at a time.
    return ((name, staged.tensor(name)) for name in sorted(known.required))
