"""One rank's parameters: what they hold, and each way in which they come to hold something else."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model_loader

from rollout_fleet.plugin.worker.cpu_engine import repack_experts_at_next_load
from rollout_fleet.plugin.worker.description import describe_layout
from rollout_fleet.plugin.worker.proof.buffers import find_buffers
from rollout_fleet.plugin.worker.proof.census import take_census
from rollout_fleet.plugin.worker.proof.dry_run import Destinations
from rollout_fleet.plugin.worker.proof.load_map import Weights, compare, fingerprints, reload_and_prove
from rollout_fleet.plugin.worker.proof.logits_watch import LogitsWatch
from rollout_fleet.plugin.worker.served_model import describe_model
from rollout_fleet.plugin.worker.staged import StagedWeights
from rollout_fleet.plugin.worker.strategies.in_place import Edit, apply_edits
from rollout_fleet.plugin.worker.strategies.jobs import Audit, Job, Preparation
from rollout_fleet.plugin.worker.strategies.received_tensors import ReceivedTensors
from rollout_fleet.protocol.engine import BASE_DIGEST, RankReply
from rollout_fleet.protocol.served_model import WeightSamples, sampling
from rollout_fleet.tensors.ipc_handles import from_json

log = logging.getLogger("vllm.rollout_fleet")

_REPLY = partial(RankReply, "")


class Rank:
    """It is made before the first load, while the parameters are those of vLLM's own cold start."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._model = worker.get_model()
        self._samples: WeightSamples = {}
        with set_current_vllm_config(worker.vllm_config):
            self._census = take_census(worker, lambda: sampling(self._base_weights(), self._samples))
        self._known = self._census.survey
        log.info(
            "Each swap compares %d parameters bit for bit, and checks that %d more are rewritten",
            len(self._known.compared),
            len(self._known.transformed),
        )
        self._cold = fingerprints(self._model, self._known.transformed)
        """Until a reload has been seen to give the same."""
        self.holds: str | None = BASE_DIGEST
        self._parameters: str | None = BASE_DIGEST
        """The digest of the parameters alone, which differs from `holds` under an adapter."""
        self._may_be_asleep = self._has_joined = False
        self._job: Job | None = None
        self._audited = 0
        self._undo: tuple[str | None, list[Edit]] | None = None
        """The digest that was held before the last swap in place, and that swap's edits."""
        self._receipt: ReceivedTensors | None = None
        self._buffers: Destinations | None = None
        """The tensors that a direct transfer may leave out. They are found when a trainer joins."""
        self._logits = LogitsWatch(self._model)
        self._slot = None
        if worker.vllm_config.lora_config:
            from rollout_fleet.plugin.worker.strategies.adapter_slot import AdapterSlot

            self._slot = AdapterSlot(worker, self._known.shapes)
            self._settle(BASE_DIGEST, None)

    def describe(self) -> RankReply:
        if self._receipt:
            raise RuntimeError("A direct transfer was left half done.")
        layout = describe_layout(self._worker, self._known, self._slot.modules if self._slot else ())
        if self._worker.rank == 0:
            served = describe_model(self._worker.model_config, self._samples)
            layout = msgspec.structs.replace(layout, model=served)
        layout = msgspec.structs.replace(layout, fixed=self._census.fixed)
        return _REPLY(layout=layout, may_be_asleep=self._may_be_asleep)

    def prepare(self, job: str, digest: str, path: str) -> RankReply:
        """Is called with one `job` until that has finished. For the weights that are held, it is an audit."""
        if self._job is None or self._job.name != job:
            self._end_job()
            placements, self._undo = self._known.placements, None
            self._job = (
                Audit(job, placements, path, self._audited)
                if digest == self.holds
                else Preparation(job, placements, path, digest, self.holds)
            )
        if self._job.is_running:
            return _REPLY(preparing=True)
        if self._job.drift:
            self.holds = self._parameters = None
        return _REPLY(mismatch=self._job.drift, unchecked=self._job.error)

    def load(self, digest: str, path: str) -> RankReply:
        job, before, undo = self._end_job(), self._parameters, self._undo
        self._forget()
        edits = job.edits if isinstance(job, Preparation) and job.digest == digest else None
        if edits is not None:
            self._undo = before, edits
            mismatch = apply_edits(edits)
        elif undo and undo[0] == digest and not apply_edits(edits := [edit.undone() for edit in undo[1]]):
            mismatch = None
        else:
            is_under_adapter = self._slot is not None and before == digest
            edits, mismatch = None, None if is_under_adapter else self._reload(digest, path)
        return _REPLY(in_place=edits is not None, mismatch=self._settle(digest, mismatch))

    def adapt(self, digest: str, path: str, base: str) -> RankReply:
        """With `base` "check", the trainer takes the present parameters for the base, so they must be it."""
        assert self._slot
        before = self._parameters
        self._forget()
        if before != BASE_DIGEST:
            if before and base == "check" and compare(self._model, self._known, self._swapped_base_weights()):
                self._parameters = before
                return _REPLY(
                    mismatch="an adapter applies to spec.model, but this run has published other weights. "
                    "Begin the run with the adapter, on a fleet whose spec.model is its base"
                )
            if mismatch := self._reload(BASE_DIGEST, ""):
                return _REPLY(mismatch=mismatch)
        self._parameters, mismatch = BASE_DIGEST, self._slot.fill(StagedWeights(path))
        self.holds = None if mismatch else digest
        return _REPLY(adapter=before == BASE_DIGEST, mismatch=mismatch)

    def check_logits(self) -> RankReply:
        return _REPLY(finite_logits=self._logits.are_finite())

    @torch.inference_mode()
    def zero_kv_cache(self) -> RankReply:
        """Attention kernels multiply a block's unused rows by zero, so a NaN there would spread."""
        for cache in self._worker.model_runner.kv_caches:
            for tensor in cache if isinstance(cache, list | tuple) else (cache,):
                tensor.zero_()
        return _REPLY()

    def rest(self, level: str) -> RankReply:
        """Is called before the engine falls asleep, and with level 0 once it is awake."""
        self._may_be_asleep = level != "0"
        if self._may_be_asleep:
            self._end_job()
            self._undo = None
            self._parameters = None if level == "2" else self._parameters
            # An adapter is small, so it is proven again after any sleep.
            self.holds = self.holds if self.holds == self._parameters else None
        return _REPLY()

    def join(self, init_info: str) -> RankReply:
        """A fault here has touched no parameter, so the engine can go on serving."""
        try:
            if self._has_joined:
                self._worker.shutdown_weight_transfer_engine()
            self._has_joined = False
            self._worker.init_weight_transfer_engine(from_json(msgspec.json.decode(init_info)))
        except (ValueError, KeyError, RuntimeError, OSError) as error:
            return _REPLY(mismatch=f"{type(error).__name__}: {error}")
        self._has_joined = True
        if self._buffers is None:
            self._buffers = find_buffers(self._worker.model_config, self._census.destinations)
        return _REPLY()

    def receive(self, update_info: str) -> RankReply:
        if self._receipt is None:
            self._end_job()
            self._forget()
            self._rehearse()
            repack_experts_at_next_load(self._worker)
            self._receipt = ReceivedTensors(self._model, self._census.fixed, self._buffers or {})
            self._worker.start_weight_update()
        self._worker.update_weights(from_json(msgspec.json.decode(update_info)))
        return _REPLY()

    def finish(self, digest: str) -> RankReply:
        assert self._receipt
        self._worker.finish_weight_update()
        receipt, self._receipt = self._receipt, None
        return _REPLY(mismatch=self._settle(digest, receipt.close(self._known)))

    def _forget(self) -> None:
        self.holds = self._parameters = self._undo = None
        self._logits.reset()

    def _settle(self, digest: str, mismatch: str | None) -> str | None:
        """For whole weights, under which no adapter is in force."""
        mismatch = mismatch or (self._slot.fill(None) if self._slot else None)
        self.holds = self._parameters = None if mismatch else digest
        return mismatch

    def _reload(self, digest: str, path: str) -> str | None:
        def staged_weights() -> Weights:
            return StagedWeights(path).as_expected(self._known.required)

        self._rehearse()
        return self._reload_from(self._swapped_base_weights if digest == BASE_DIGEST else staged_weights)

    def _rehearse(self) -> None:
        """Values that vLLM packs cannot be compared, so its reload must once match its own cold start."""
        if self._cold:
            self._reload_from(self._swapped_base_weights)
            warm = fingerprints(self._model, self._cold)
            if name := next((name for name in self._cold if warm.get(name) != self._cold[name]), None):
                raise RuntimeError(
                    f"This vLLM reloads {name} otherwise than it loads it, so no sync can be trusted."
                )
            self._cold = {}

    def _reload_from(self, weights: Callable[[], Weights]) -> str | None:
        repack_experts_at_next_load(self._worker)
        with set_current_vllm_config(self._worker.vllm_config):
            return reload_and_prove(self._model, self._known, weights, self._worker.reload_weights)

    def _end_job(self) -> Job | None:
        job, self._job = self._job, None
        if job:
            job.stop()
        if isinstance(job, Audit):
            self._audited = job.reached
        return job

    def _swapped_base_weights(self) -> Weights:
        return ((name, tensor) for name, tensor in self._base_weights() if name not in self._census.fixed)

    def _base_weights(self) -> Weights:
        config = self._worker.load_config
        loader = get_model_loader(config)
        if not hasattr(loader, "get_all_weights"):
            raise ValueError(f"vLLM cannot reload with --load-format {config.load_format}. Remove it.")
        weights: Weights = loader.get_all_weights(self._worker.model_config, self._model)
        return weights
