"""Measures a sync on real vLLM, against vLLM's own reload of the same weights.

`BENCH_PARTS=memory,idle` runs only some of its parts, and gives only their figures.
"""

import asyncio
import contextlib
import itertools
import os
import tempfile
from pathlib import Path

from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.real_engine import StockReload, benchmark_vllm, time_stock_start
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import IS_TINY, sized
from tests.benchmarks.support.streams import PROMPT
from tests.benchmarks.swap import replica_costs
from tests.benchmarks.swap.comparison import (
    DEFAULT_POLICY,
    GAP_REPEATS,
    RUNNING_REQUESTS,
    TOKENS_BEFORE_SWAP,
    Comparison,
)
from tests.engine.on_paper.cases import swap_on_paper
from tests.support.rig import Rig

PARTS = ("memory", "idle", "load", "growth", "host_copy", "start", "experts", "paper")
REPEATS = sized(9, tiny=1)
LOADED_REPEATS = sized(5, tiny=1)
METHOD = (
    f"{checkpoints.METHOD} One vLLM on the CPU, in bfloat16, behind a real gateway, and an agent with no "
    "host copy. The benchmark "
    f"takes the operator's place, so no time in Kubernetes counts. The two ways take turns {REPEATS} times "
    "on the idle engine under Keep, and a figure is the ratio of two medians. Stock saves to memory, pauses, "
    "reloads and resumes. A landing's floor is its pause, its logits check and its first token. "
    f"Under load they take turns {LOADED_REPEATS} times, under the default policy, "
    f"{DEFAULT_POLICY}: the weights are staged or saved, {RUNNING_REQUESTS} new streams with "
    f"{len(PROMPT)}-token prompts get {TOKENS_BEFORE_SWAP} tokens each, and then the swap begins. Stock then "
    "also resets the cache of its running requests. A pause includes the wait for the running step, and a "
    "standstill is the rest of it. Both end before the requests are recomputed, which the gap under load "
    "includes: that is the longest wait between two tokens of any stream. Recomputing alone is the same "
    "with no weights written. The other gaps are for one client that streams one request after another. "
    f"{replica_costs.METHOD} "
    "A start runs from the engine's process to its first token, once with the plugin and the agent and then "
    f"once with neither. {checkpoints.MOE_METHOD} Its {REPEATS} swaps all come before stock's, since a stock "
    "reload on the CPU does not pack the experts again. Launches and waits are the most in any swap on "
    "paper, which runs the CUDA code of vLLM and of the plugin with no GPU."
)
RATIOS = {
    "gap_vs_stock_reload_under_load": ("gap_seconds_under_load", "stock_gap_seconds_under_load"),
    "gap_vs_recomputing_alone": ("gap_seconds_under_load", "gap_seconds_recomputing_alone_under_load"),
    "pause_vs_stock_reload_under_load": ("pause_seconds_under_load", "stock_pause_seconds_under_load"),
    "standstill_vs_stock_reload_under_load": (
        "standstill_seconds_under_load",
        "stock_standstill_seconds_under_load",
    ),
    "pause_vs_stock_reload": ("pause_seconds", "stock_pause_seconds"),
    "moe_pause_vs_stock_reload": ("moe_pause_seconds", "moe_stock_pause_seconds"),
    "landing_vs_stock_reload": ("landing_seconds", "stock_landing_seconds"),
    "landing_floor_vs_stock_reload": ("landing_floor_seconds", "stock_landing_seconds"),
    "start_vs_stock": ("start_seconds", "stock_start_seconds"),
    "agent_memory_vs_model": ("agent_added_bytes", "model_bytes"),
    "pod_memory_vs_model": ("pod_added_bytes", "model_bytes"),
    "pod_memory_at_first_version_vs_model": ("pod_added_bytes_at_first_version", "model_bytes"),
    "replica_time_growth_at_10x": ("replica_seconds", "replica_seconds_at_a_tenth"),
}


async def measure_swaps(rig, vllm, states, memory, samples, parts):
    replica, fleet = await rig.add_replica(vllm.url, host_copy=False), await rig.add_gateway()
    comparison = Comparison(rig, replica, fleet, StockReload(await replica.engine(), memory), states)
    await comparison.when_idle(Samples())  # warms up both ways
    for _ in range(REPEATS if "idle" in parts else 0):
        assert await comparison.when_idle(samples) == "InPlace"
    if "load" in parts:
        for _ in range(LOADED_REPEATS):
            await comparison.under_load(samples)
        for _ in range(GAP_REPEATS):
            await comparison.bounds_under_load(samples)
        await comparison.gaps_by_policy(samples)
    await replica.server.stop()


async def measure_dense(folder, memory, samples, parts):
    states = checkpoints.load_checkpoints()
    samples["model_bytes"].append(sum(tensor.nbytes for tensor in states[0].values()))
    with benchmark_vllm(folder, dtype="bfloat16") as vllm:
        async with Rig(folder, patience=300) as rig:
            with samples.timing("start_seconds"):
                await rig.add_replica(vllm.url)
                await (await rig.add_gateway()).generate(PROMPT, max_tokens=1)
            await rig.replicas.pop().server.stop()
            if "memory" in parts:
                await replica_costs.measure_pod_memory(rig, vllm, states, memory / "lean", samples)
            if parts & {"idle", "load"}:
                await measure_swaps(rig, vllm, states, memory, samples, parts)
            if "growth" in parts:
                await replica_costs.time_replica(rig, vllm, states[0], samples["replica_seconds"])
            if "host_copy" in parts:
                await replica_costs.measure_agent_memory(rig, vllm, states, memory / "stage", samples)
    if "start" in parts:
        samples["stock_start_seconds"].append(await time_stock_start(folder, PROMPT, dtype="bfloat16"))


async def measure_small(folder, samples):
    state = replica_costs.save_small_model(folder / "model")
    samples["model_bytes_at_a_tenth"].append(sum(tensor.nbytes for tensor in state.values()))
    with benchmark_vllm(folder, folder / "model", dtype="bfloat16") as vllm:
        async with Rig(folder, patience=300) as rig:
            await replica_costs.time_replica(rig, vllm, state, samples["replica_seconds_at_a_tenth"])


async def measure_experts(folder, memory, samples):
    states = checkpoints.make_moe_checkpoints(folder / "model")
    with benchmark_vllm(folder, folder / "model", dtype="bfloat16") as vllm:
        async with Rig(folder, patience=300) as rig:
            replica = await rig.add_replica(vllm.url, host_copy=False)
            steps = itertools.islice(checkpoints.back_and_forth(states), 1 + REPEATS)
            swaps = [await rig.publish(replica, state, number, "Keep") for number, state in enumerate(steps)]
            assert {swap.method for swap in swaps[1:]} == {"InPlace"}
            samples["moe_pause_seconds"] += [swap.pause_seconds for swap in swaps[1:]]

            stock = StockReload(await replica.engine(), memory)
            for state in itertools.islice(checkpoints.back_and_forth(states), 1 + REPEATS):
                stock.save(state)
                samples["moe_stock_pause_seconds"].append((await stock.reload()).pause)
            del samples["moe_stock_pause_seconds"][0]  # which warmed up, as the first swap did


def count_on_paper(folder):
    seen = swap_on_paper(folder).values()
    assert all(each["in_place"] for each in seen)
    return {f"device_{name}_in_pause": max(each[name] for each in seen) for name in ("waits", "launches")}


def run():
    samples, parts = Samples(), set(os.environ.get("BENCH_PARTS", ",".join(PARTS)).split(","))
    assert parts <= set(PARTS), f"BENCH_PARTS may name only {', '.join(PARTS)}."
    with contextlib.ExitStack() as stack:

        def new_folder(within=None):
            return Path(stack.enter_context(tempfile.TemporaryDirectory(dir=within)))

        if parts - {"experts", "paper"}:
            asyncio.run(measure_dense(new_folder(), new_folder("/dev/shm"), samples, parts))
        if "growth" in parts:
            asyncio.run(measure_small(new_folder(), samples))
        if "experts" in parts:
            asyncio.run(measure_experts(new_folder(), new_folder("/dev/shm"), samples))
        # At the tiny size, the engine tier has run these very swaps on paper.
        counts = count_on_paper(new_folder()) if "paper" in parts and not IS_TINY else {}

    medians = [name for name in samples if name.startswith("gap_") or name.endswith("_under_load")]
    figures = {
        **{figure: samples.ratio(*names) for figure, names in RATIOS.items() if samples.keys() >= set(names)},
        **counts,
        **{name: samples.median(name) for name in medians},
    }
    return {"figures": figures, "method": METHOD, "samples": samples}
