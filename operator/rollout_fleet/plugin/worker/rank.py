"""One rank's record of the weights that it holds, and the calls by which the agent changes them."""

import logging
from typing import Any

import msgspec
import torch
from vllm.config import set_current_vllm_config

from rollout_fleet.plugin.worker.description import describe_layout
from rollout_fleet.plugin.worker.proof.logits_watch import LogitsWatch
from rollout_fleet.plugin.worker.proof.tensor_roles import find_tensor_roles
from rollout_fleet.plugin.worker.served_model import describe_model
from rollout_fleet.plugin.worker.staged import StagedWeights
from rollout_fleet.plugin.worker.strategies.in_place import InPlace
from rollout_fleet.plugin.worker.strategies.reload import Reload, read_base_weights
from rollout_fleet.plugin.worker.strategies.transfer import Transfer
from rollout_fleet.protocol.engine import BASE_DIGEST, RankReply
from rollout_fleet.protocol.served_model import WeightSamples, sampling

log = logging.getLogger("vllm.rollout_fleet")

_WRONG_BASE = (
    "an adapter applies to spec.model, but this run has published other weights. "
    "Begin the run with the adapter, on a fleet whose spec.model is its base"
)


class Rank:
    """Each public method is a call from the agent. Its arguments are strings, as `/collective_rpc` demands.

    A rank is made before the first load, while the parameters are those of vLLM's own cold start. It drops
    its proof before every write, so a write that breaks off leaves it holding nothing.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._samples: WeightSamples = {}
        with set_current_vllm_config(worker.vllm_config):
            self._roles = find_tensor_roles(
                worker, lambda: sampling(read_base_weights(worker), self._samples)
            )
        load_map = self._roles.load_map
        log.info(
            "Each swap compares %d parameters bit for bit, and checks that %d more are rewritten",
            len(load_map.compared),
            len(load_map.transformed),
        )

        self._reload = Reload(worker, self._roles)
        self._in_place = InPlace(load_map.placements)
        self._transfer = Transfer(worker, self._roles)
        self._adapter = None
        if worker.vllm_config.lora_config:
            # Only fleets with adapters depend on the private parts of vLLM that this module imports.
            from rollout_fleet.plugin.worker.strategies.adapter import Adapter

            self._adapter = Adapter(worker, load_map.shapes)
        self._logits = LogitsWatch(worker.get_model())

        self.holds: str | None = None
        """The digest of the version that this rank has proven."""
        self._parameters: str | None = None
        """The digest of the parameters alone, which differs from `holds` under an adapter."""
        self._may_be_asleep = False
        self._accept(BASE_DIGEST, mismatch=None)

    def describe(self) -> RankReply:
        if self._transfer.is_open:
            raise RuntimeError("A direct transfer was left half done.")
        adaptable = self._adapter.modules if self._adapter else ()
        is_first = self._worker.rank == 0
        layout = msgspec.structs.replace(
            describe_layout(self._worker, self._roles.load_map, adaptable),
            fixed=self._roles.fixed,
            model=describe_model(self._worker.model_config, self._samples) if is_first else None,
        )
        return RankReply(layout=layout, may_be_asleep=self._may_be_asleep)

    def prepare(self, job_name: str, digest: str, path: str) -> RankReply:
        """Starts or polls a comparison with staged weights. For the weights that are held, it is an audit."""
        job = self._in_place.compare(job_name, digest, path, self.holds)
        if job.is_running:
            return RankReply(preparing=True)
        if job.drift:
            self.holds = self._parameters = None
        return RankReply(mismatch=job.drift, unchecked=job.error)

    def load(self, digest: str, path: str) -> RankReply:
        """Writes whole weights in the cheapest way that is open."""
        before = self._drop_proof()
        edits = self._in_place.take_edits(digest)
        if edits is not None:
            mismatch = self._in_place.write(edits, before)
            return RankReply(in_place=True, mismatch=self._accept(digest, mismatch))
        if self._in_place.undo_to(digest):
            return RankReply(in_place=True, mismatch=self._accept(digest, mismatch=None))

        only_drops_adapter = self._adapter is not None and before == digest
        mismatch = None if only_drops_adapter else self._reload.load(digest, path)
        return RankReply(mismatch=self._accept(digest, mismatch))

    def adapt(self, digest: str, path: str, base: str) -> RankReply:
        """Puts an adapter on top of `spec.model`, whose weights it first restores if need be.

        If `base` is "check", the trainer takes the present parameters for the adapter's base. They must then
        equal `spec.model`, or the fleet would serve something other than what is being trained.
        """
        assert self._adapter
        self._in_place.reset()
        before = self._drop_proof()
        if before != BASE_DIGEST:
            if before and base == "check" and not self._reload.equals_base():
                self._parameters = before
                return RankReply(mismatch=_WRONG_BASE)
            if mismatch := self._reload.load_base():
                return RankReply(mismatch=mismatch)
        self._parameters = BASE_DIGEST

        mismatch = self._adapter.load(StagedWeights(path))
        self.holds = None if mismatch else digest
        return RankReply(adapter=before == BASE_DIGEST, mismatch=mismatch)

    def join(self, init_info: str) -> RankReply:
        return RankReply(mismatch=self._transfer.join(init_info))

    def receive(self, update_info: str) -> RankReply:
        if not self._transfer.is_open:
            self._in_place.reset()
            self._drop_proof()
            self._reload.check_against_cold_start()  # a transfer goes through the same code in vLLM
            self._transfer.start()
        self._transfer.receive(update_info)
        return RankReply()

    def finish(self, digest: str) -> RankReply:
        return RankReply(mismatch=self._accept(digest, self._transfer.finish()))

    def rest(self, level: str) -> RankReply:
        """Notes that the engine is about to sleep at this level, or with level 0 that it is awake."""
        self._may_be_asleep = level != "0"
        if self._may_be_asleep:
            self._in_place.reset()
            if level == "2":
                self._parameters = None
            # An adapter is small, so it is proven again after a sleep of either level.
            if self.holds != self._parameters:
                self.holds = None
        return RankReply()

    def check_logits(self) -> RankReply:
        return RankReply(finite_logits=self._logits.are_finite())

    @torch.inference_mode()
    def zero_kv_cache(self) -> RankReply:
        """Clears the cache. Attention kernels multiply a block's unused rows by zero, which keeps a NaN."""
        for cache in self._worker.model_runner.kv_caches:
            tensors = cache if isinstance(cache, list | tuple) else [cache]
            for tensor in tensors:
                tensor.zero_()
        return RankReply()

    def _drop_proof(self) -> str | None:
        """Forgets what the rank holds, and returns the digest that its parameters had."""
        before = self._parameters
        self.holds = self._parameters = None
        self._logits.reset()
        return before

    def _accept(self, digest: str, mismatch: str | None) -> str | None:
        """Clears any adapter and records whole weights as proven, unless there is a mismatch to return."""
        if self._adapter and not mismatch:
            mismatch = self._adapter.clear()
        if not mismatch:
            self.holds = self._parameters = digest
        return mismatch
