"""Measures the delta codec against XOR and zstd, and what publishing costs a trainer."""

import multiprocessing
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from rollout_fleet import WeightVersion
from rollout_fleet.agent.staging.delta_cache import DeltaCache
from rollout_fleet.agent.staging.host_copies import HostCopies, tensors_of
from rollout_fleet.agent.staging.host_copy_builder import HostCopyBuilder
from rollout_fleet.protocol.engine import Layout
from rollout_fleet.weights.checkpoint import Checkpoint, open_checkpoint
from rollout_fleet.weights.format.manifest import (
    FORMAT,
    FULL_CODEC,
    VersionManifest,
    digest_of,
    record_tensors,
)
from rollout_fleet.weights.parallel import THREADS
from rollout_fleet.weights.store.paths import version_folder
from rollout_fleet.weights.store.writer import Published, store_version
from tests.benchmarks.support import checkpoints, trainer, xor_zstd
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import sized
from tests.support.contents import copy_of, store_at

REPEATS = sized(3, tiny=1)
METHOD = (
    f"{checkpoints.METHOD} Each pair of consecutive checkpoints is timed {REPEATS} times in each direction, "
    f"the two codecs in turn, on {THREADS} threads each. Encoding is the publisher's own path, up to the "
    "manifest. Decoding is the agent's own: it reads the version, checks it, and hashes every tensor of the "
    "result, which the plugin can then read. Folding the result into the base file follows the swap, and is "
    "timed apart. All files are in memory. The baseline works on arrays, in place, with no files. A figure "
    f"is the ratio of two medians. Bytes include the manifest. {trainer.METHOD}"
)


class Pipeline:
    """A publisher and an agent that go back and forth between two checkpoints."""

    def __init__(self, folder, pair, scale):
        self._store, self._number = store_at(folder), 0
        self._copies, self._delta_cache = HostCopies(folder / "copies"), DeltaCache(folder / "pieces")
        self._pair = [
            copy_of({f"{copy}.{name}": each for name, each in state.items() for copy in range(scale)})
            for state in pair
        ]
        tensors = self._pair[0].tensors
        names = frozenset(tensors.tensor_specs)
        self._layout = Layout({name: spec.shape for name, spec in tensors.tensor_specs.items()}, names, names)
        records = record_tensors(tensors.tensor_specs, tensors.hash())
        self._last = Published(
            VersionManifest(1, 0, digest_of(records), FORMAT, FULL_CODEC, records), self._pair[0]
        )
        self._stage(Checkpoint("the first version", tensors))

    def encode(self):
        self._number += 1
        version = WeightVersion(1, self._number)
        self.folder = version_folder(self._store, version)
        self._last = store_version(self.folder, version, self._pair[self._number % 2], self._last)

    def decode(self):
        held = {digest: tensors_of(copy) for digest, copy in self._copies.held.items()}
        self._stage(open_checkpoint(self.folder, held))

    def fold(self):
        self._copies.evict_except({self._last.manifest.digest})

    def is_true(self):
        return self._copies.is_sound(self._last.manifest.digest)

    def _stage(self, checkpoint):
        for delta in checkpoint.deltas:
            self._delta_cache.fetch(delta, lambda: None)
        builder = HostCopyBuilder(
            checkpoint, self._delta_cache.folder, self._copies, self._layout, lambda: None
        )
        self._copies.add(*builder.build(self._last.manifest.digest, in_place=True))


def as_bytes(state):
    return {name: tensor.reshape(-1).view(torch.uint8).numpy() for name, tensor in state.items()}


def compare(samples, pair, scale=1):
    suffix, weights = "" if scale == 1 else f"_at_{scale}x", as_bytes(pair[0])
    weights = {name: array.copy() for name, array in weights.items()}
    with TemporaryDirectory(dir="/dev/shm") as folder:
        pipeline = Pipeline(Path(folder), pair, scale)
        for new in map(as_bytes, (pair[1], pair[0]) * REPEATS):
            for step in (pipeline.encode, pipeline.decode, pipeline.fold):
                with samples.timing(f"{step.__name__}_seconds{suffix}"):
                    step()
            assert pipeline.is_true()
            if scale == 1:
                with samples.timing("xor_zstd_encode_seconds"):
                    encoded = xor_zstd.encode(weights, new, THREADS)
                with samples.timing("xor_zstd_decode_seconds"):
                    xor_zstd.decode_in_place(weights, encoded, THREADS)
                assert all(np.array_equal(weights[name], new[name]) for name in new)
                samples["bytes"].append(sum(map(pipeline.folder.size, pipeline.folder.names())))
                samples["xor_zstd_bytes"].append(sum(len(patch) for patch, _ in encoded.values()))


def run():
    states, samples = checkpoints.load_checkpoints(), Samples()
    elements = sum(tensor.numel() for tensor in states[0].values())
    for old, new in pairwise(states):
        share = sum((old[name] != new[name]).sum().item() for name in old) / elements
        assert 0.005 <= share <= 0.03, f"{share:.2%} of the elements changed, which is no typical RL step."
        samples["changed_share"].append(share)
        compare(samples, (old, new))
    compare(samples, states[1:3], scale=10)
    with multiprocessing.get_context("spawn").Pool(1) as process:
        samples.update(process.apply(trainer.measure))

    def round_trip(suffix):
        return sum(samples.median(f"{step}_seconds{suffix}") for step in ("encode", "decode", "fold"))

    figures = {
        "bytes_vs_xor_zstd": sum(samples["bytes"]) / sum(samples["xor_zstd_bytes"]),
        "bytes_vs_full": samples.median("bytes") / (2 * elements),
        "encode_time_vs_xor_zstd": samples.ratio("encode_seconds", "xor_zstd_encode_seconds"),
        "decode_time_vs_xor_zstd": samples.ratio("decode_seconds", "xor_zstd_decode_seconds"),
        "decode_and_fold_time_vs_xor_zstd": sum(
            samples.ratio(f"{step}_seconds", "xor_zstd_decode_seconds") for step in ("decode", "fold")
        ),
        "time_growth_at_10x": round_trip("_at_10x") / round_trip(""),
        "trainer_blocked_vs_copy": samples.ratio("publish_blocked_seconds", "copy_seconds"),
        "trainer_blocked_vs_copy_into_used_memory": samples.ratio(
            "publish_blocked_seconds", "copy_into_used_memory_seconds"
        ),
        "trainer_memory_vs_model": samples.median("trainer_added_bytes") / (2 * elements),
    }
    return {"figures": figures, "method": METHOD, "samples": samples}
