"""A sync on real vLLM, against vLLM's own reload of the same weights."""

import asyncio
import itertools
import json
import tempfile
import time
from pathlib import Path

from safetensors.torch import save_file

from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.memory import anonymous_bytes, folder_bytes, peak_of
from tests.benchmarks.support.processes import Servers
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import sized
from tests.engine.vllm_process import running_vllm
from tests.support.contracts.engine_contract import sample
from tests.support.rig import Rig

REPEATS = sized(9, tiny=1)
GAP_REPEATS = sized(3, tiny=1)
MEMORY_SYNCS = sized(24, tiny=2)
PROMPT = [5, 6, 7]
METHOD = (
    f"{checkpoints.METHOD} One vLLM on the CPU, in bfloat16, behind a real agent and gateway. The benchmark "
    f"takes the operator's place, so no time in Kubernetes counts. The two ways take turns {REPEATS} times "
    "on the idle engine, and a figure is the ratio of two medians. Stock saves to memory, pauses, reloads "
    "and resumes. A gap is the longest wait between two tokens across one swap, for a client that streams "
    "one request after another. The agent's memory is what it allocates and all its files, at the peak of "
    f"{MEMORY_SYNCS} delta syncs."
)


async def stock_sync(engine, fleet, state, folder, samples):
    with samples.timing("stock_landing_seconds"):
        save_file(state, folder / "model.safetensors")
        with samples.timing("stock_pause_seconds"):
            # In this order the query goes to vLLM's own route, past the plugin's quicker pause.
            async with engine.api.request("POST", "/pause?clear_cache=false&mode=keep", b"") as response:
                response.raise_for_status()
            call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            async with engine.api.request("POST", "/collective_rpc", json.dumps(call).encode()) as response:
                response.raise_for_status()
            await engine.resume()
        await sample(fleet, PROMPT, max_tokens=1)


async def longest_gap(rig, sync):
    arrivals, body = [], {"prompt": PROMPT, "max_tokens": 40, "ignore_eos": True, "stream": True}

    async def stream_for_ever():
        while True:
            async with rig.session.post(rig.gateway.url + "/v1/completions", json=body) as response:
                async for line in response.content:
                    if b'"finish_reason":null' in line:
                        arrivals.append(time.perf_counter())

    async def more_tokens():
        enough = len(arrivals) + 4
        while len(arrivals) < enough:
            await asyncio.sleep(0.01)

    streaming = asyncio.create_task(stream_for_ever())
    await more_tokens()
    await sync()
    await more_tokens()
    streaming.cancel()
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


async def measure_agent_memory(rig, vllm, stage, states, samples):
    """The agent runs as a process of its own here, from before it has any copy."""
    with Servers(rig, stage.parent) as servers:
        agent = await servers.agent(vllm.url, stage)
        replica = agent.replica
        before = anonymous_bytes(agent.pid)
        steps = enumerate(itertools.cycle(states + states[-2:0:-1]), start=1000)
        number, state = next(steps)
        await rig.publish(replica, state, number)
        with peak_of(
            lambda: anonymous_bytes(agent.pid) - before + folder_bytes(stage), samples["agent_added_bytes"]
        ):
            for number, state in itertools.islice(steps, MEMORY_SYNCS):
                assert (await rig.publish(replica, state, number)).method == "InPlace"
    samples["model_bytes"].append(sum(tensor.nbytes for tensor in state.values()))


async def measure(rig, vllm, memory, samples):
    states = checkpoints.load_checkpoints()
    steps = enumerate(itertools.cycle(states + states[-2:0:-1]))
    replica = await rig.add_replica(vllm.url)
    fleet, engine = await rig.add_gateway(), await replica.engine()

    async def sync(policy):
        number, state = next(steps)
        return state, await rig.publish(replica, state, number, policy)

    await stock_sync(engine, fleet, (await sync("Keep"))[0], memory, Samples())  # warms up both ways
    for _ in range(REPEATS):
        with samples.timing("landing_seconds"):
            state, swap = await sync("Keep")
            await sample(fleet, PROMPT, max_tokens=1)
        assert swap.method == "InPlace"
        samples["pause_seconds"].append(swap.pause_seconds)
        for step, seconds in swap.step_seconds.items():
            samples[f"{step}_step_seconds"].append(seconds)
        await stock_sync(engine, fleet, state, memory, samples)
    for policy in ("Keep", "Recompute", "Drain", "Abort") * GAP_REPEATS:
        samples[f"gap_seconds_{policy.lower()}"].append(
            await longest_gap(rig, lambda policy=policy: sync(policy))
        )
    samples["gap_seconds_with_no_swap"].append(await longest_gap(rig, lambda: asyncio.sleep(1)))
    await replica.server.stop()
    await measure_agent_memory(rig, vllm, memory / "stage", states, samples)


def run():
    model, samples = checkpoints.model_folder(), Samples()

    async def in_rig(folder, memory, vllm):
        async with Rig(folder, patience=300) as rig:
            await measure(rig, vllm, memory, samples)

    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
        running_vllm(Path(folder), dtype="bfloat16", model=model) as vllm,
    ):
        asyncio.run(in_rig(Path(folder), Path(memory), vllm))

    figures = {
        "pause_vs_stock_reload": samples.ratio("pause_seconds", "stock_pause_seconds"),
        "landing_vs_stock_reload": samples.ratio("landing_seconds", "stock_landing_seconds"),
        "agent_memory_vs_model": samples.ratio("agent_added_bytes", "model_bytes"),
        **{name: samples.median(name) for name in samples if name.startswith("gap_")},
    }
    return {"figures": figures, "method": METHOD, "samples": samples}
