"""The delta codec against XOR and zstd."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import torch
import xxhash

from rollout_fleet.weights.delta import apply_patch
from rollout_fleet.weights.diff import diff_tensors
from rollout_fleet.weights.manifest import record_tensors
from rollout_fleet.weights.tensor import THREADS, RawTensor
from tests.benchmarks import checkpoints, xor_zstd
from tests.benchmarks.samples import Samples

REPEATS = 5
METHOD = (
    f"{checkpoints.METHOD} Each pair of consecutive checkpoints is timed {REPEATS} times, the two codecs "
    f"in turn, in memory on {THREADS} threads each. Both leave the new weights in the old ones' place and "
    "verify every tensor. A figure is the ratio of two medians. Bytes are the patches', with no manifest."
)


def as_bytes(state):
    return {name: tensor.reshape(-1).view(torch.uint8).numpy() for name, tensor in state.items()}


def as_raw(arrays):
    return {
        name: RawTensor.from_buffer("BF16", (array.size // 2,), array.data) for name, array in arrays.items()
    }


def decode_in_place(weights, diff):
    def decode_one(name):
        hasher, offset, chunks = xxhash.xxh3_128(), 0, raw[name].chunks()
        for chunk in apply_patch(diff.patches[name], chunks, 2) if name in diff.patches else chunks:
            hasher.update(chunk)
            weights[name][offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
            offset += len(chunk)
        assert hasher.hexdigest() == diff.hashes[name]

    raw = as_raw(weights)
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(decode_one, sorted(weights, key=lambda name: -weights[name].size)))


def copied(arrays, times=1):
    return {f"{name}.{copy}": array.copy() for name, array in arrays.items() for copy in range(times)}


def compare(samples, old, new, scale=1):
    new, suffix = copied(new, scale), "" if scale == 1 else f"_at_{scale}x"
    raw = as_raw(copied(old, scale))
    records = record_tensors(raw, {name: tensor.hash() for name, tensor in raw.items()})
    del raw
    for _ in range(REPEATS):
        weights = copied(old, scale)
        with samples.timing(f"encode_seconds{suffix}"):
            diff = diff_tensors(as_raw(weights), records, as_raw(new))
        with samples.timing(f"decode_seconds{suffix}"):
            decode_in_place(weights, diff)
        assert all(np.array_equal(weights[name], new[name]) for name in new)
        if scale == 1:
            weights = copied(old)
            with samples.timing("xor_zstd_encode_seconds"):
                encoded = xor_zstd.encode(weights, new, THREADS)
            with samples.timing("xor_zstd_decode_seconds"):
                xor_zstd.decode_in_place(weights, encoded, THREADS)
    if scale == 1:
        samples["bytes"].append(sum(map(len, diff.patches.values())))
        samples["xor_zstd_bytes"].append(sum(len(patch) for patch, _ in encoded.values()))


def run():
    states, samples = checkpoints.load_checkpoints(), Samples()
    elements = sum(tensor.numel() for tensor in states[0].values())
    for old, new in pairwise(states):
        share = sum((old[name] != new[name]).sum().item() for name in old) / elements
        assert 0.005 <= share <= 0.03, f"{share:.2%} of the elements changed, which is no typical RL step."
        samples["changed_share"].append(share)
        compare(samples, as_bytes(old), as_bytes(new))
    compare(samples, as_bytes(states[1]), as_bytes(states[2]), scale=10)

    def round_trip(suffix):
        return samples.median(f"encode_seconds{suffix}") + samples.median(f"decode_seconds{suffix}")

    figures = {
        "bytes_vs_xor_zstd": sum(samples["bytes"]) / sum(samples["xor_zstd_bytes"]),
        "bytes_vs_full": samples.median("bytes") / (2 * elements),
        "encode_time_vs_xor_zstd": samples.ratio("encode_seconds", "xor_zstd_encode_seconds"),
        "decode_time_vs_xor_zstd": samples.ratio("decode_seconds", "xor_zstd_decode_seconds"),
        "time_growth_at_10x": round_trip("_at_10x") / round_trip(""),
    }
    return {"figures": figures, "method": METHOD, "samples": samples}
