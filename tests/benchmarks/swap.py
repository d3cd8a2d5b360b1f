"""Measures a sync on real vLLM, against vLLM's own reload of the same weights."""

import asyncio
import contextlib
import itertools
import json
import tempfile
import time
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from rollout_fleet.api.rollout_replica import SyncDefaults
from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.memory import anonymous_bytes, folder_bytes, peak_of
from tests.benchmarks.support.processes import Servers
from tests.benchmarks.support.real_engine import benchmark_vllm
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import sized
from tests.support.rig import Rig
from tests.support.waiting import soon

REPEATS = sized(9, tiny=1)
GAP_REPEATS = sized(3, tiny=1)
MEMORY_SYNCS = sized(24, tiny=2)
PROMPT = [5, 6, 7]
DEFAULT_POLICY = SyncDefaults().in_flight_policy
RUNNING_REQUESTS = 8
TOKENS_BEFORE_SWAP = 16
METHOD = (
    f"{checkpoints.METHOD} One vLLM on the CPU, in bfloat16, behind a real agent and gateway. The benchmark "
    f"takes the operator's place, so no time in Kubernetes counts. The two ways take turns {REPEATS} times "
    "on the idle engine under Keep, and a figure is the ratio of two medians. Stock saves to memory, pauses, "
    f"reloads and resumes. Under load they take turns {REPEATS} times more, under the default policy, "
    f"{DEFAULT_POLICY}: the weights are staged or saved, {RUNNING_REQUESTS} new streams with "
    f"{len(PROMPT)}-token prompts get {TOKENS_BEFORE_SWAP} tokens each, and then the swap begins. Stock then "
    "also resets the cache of its running requests. A pause includes the wait for the running step. It ends "
    "before the requests are recomputed, which the gap under load includes: that is the longest wait between "
    "two tokens of any stream. The other gaps are for one client that streams one request after another. The "
    f"agent's memory is what it allocates and all its files, at the peak of {MEMORY_SYNCS} delta syncs."
)


class Streams:
    """Clients that each stream one request after another, and note when every token arrives."""

    def __init__(self, rig, clients, max_tokens):
        self._rig = rig
        self._body = {"prompt": PROMPT, "max_tokens": max_tokens, "ignore_eos": True, "stream": True}
        self._arrivals = [[] for _ in range(clients)]

    async def longest_gap(self, action, tokens_before=4):
        """Returns the longest wait between two tokens of one client, from when `action` begins."""
        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(self._stream(arrivals)) for arrivals in self._arrivals]
            await self._await_tokens(tokens_before)
            began = time.perf_counter()
            await action()
            await self._await_tokens(4)
            for client in clients:
                client.cancel()
        pairs = (pair for arrivals in self._arrivals for pair in itertools.pairwise(arrivals))
        return max(later - earlier for earlier, later in pairs if later > began)

    async def _stream(self, arrivals):
        url = self._rig.gateway.url + "/v1/completions"
        while True:
            async with self._rig.session.post(url, json=self._body, raise_for_status=True) as response:
                async for line in response.content:
                    if b'"finish_reason":null' in line:
                        arrivals.append(time.perf_counter())

    async def _await_tokens(self, count):
        wanted = [(arrivals, len(arrivals) + count) for arrivals in self._arrivals]
        await soon(lambda: all(len(arrivals) >= enough for arrivals, enough in wanted), 300, 0.01)


class Comparison:
    """Gives one engine each checkpoint twice: through the agent, and then by vLLM's own reload."""

    def __init__(self, rig, replica, fleet, engine, states, folder):
        self._rig, self._replica, self._fleet, self._engine = rig, replica, fleet, engine
        self._steps = enumerate(checkpoints.back_and_forth(states))
        self._folder = folder

    async def when_idle(self, samples):
        number, state = next(self._steps)
        with samples.timing("landing_seconds"):
            swap = await self._rig.publish(self._replica, state, number, "Keep")
            await self._fleet.generate(PROMPT, max_tokens=1)
        samples["pause_seconds"].append(swap.pause_seconds)
        for step, seconds in swap.step_seconds.items():
            samples[f"{step}_step_seconds"].append(seconds)

        with samples.timing("stock_landing_seconds"):
            save_file(state, self._folder / "model.safetensors")
            with samples.timing("stock_pause_seconds"):
                await self._stock_reload(recompute=False)
            await self._fleet.generate(PROMPT, max_tokens=1)
        return swap.method

    async def under_load(self, samples):
        async def swap():
            status = await self._replica.swap(update)
            assert (status.serving, status.last_swap.method) == (update.version, "InPlace")
            samples["pause_seconds_under_load"].append(status.last_swap.pause_seconds)

        async def stock_reload():
            with samples.timing("stock_pause_seconds_under_load"):
                await self._stock_reload(recompute=True)

        number, state = next(self._steps)
        update = await self._rig.write(state, number, DEFAULT_POLICY)
        await self._replica.offer(update)
        save_file(state, self._folder / "model.safetensors")
        for name, action in (
            ("gap_seconds_under_load", swap),
            ("stock_gap_seconds_under_load", stock_reload),
        ):
            streams = Streams(self._rig, RUNNING_REQUESTS, max_tokens=1000)
            samples[name].append(await streams.longest_gap(action, TOKENS_BEFORE_SWAP))

    async def gaps_by_policy(self, samples):
        async def gap_across(action):
            return await Streams(self._rig, clients=1, max_tokens=40).longest_gap(action)

        for policy in ("Keep", "Recompute", "Drain", "Abort") * GAP_REPEATS:
            number, state = next(self._steps)
            sync = partial(self._rig.publish, self._replica, state, number, policy)
            samples[f"gap_seconds_{policy.lower()}"].append(await gap_across(sync))
        samples["gap_seconds_with_no_swap"].append(await gap_across(partial(asyncio.sleep, 1)))

    async def _stock_reload(self, *, recompute):
        # In this order the query goes to vLLM's own route, past the plugin's quicker pause.
        await self._post("/pause?clear_cache=false&mode=keep")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
        await self._post("/collective_rpc", json.dumps(call).encode())
        if recompute:
            assert await self._engine.reset_cache(recompute_running=True)
        await self._engine.resume()

    async def _post(self, path, body=b""):
        async with self._engine.api.request("POST", path, body) as response:
            response.raise_for_status()


async def measure_swaps(rig, vllm, states, memory, samples):
    replica = await rig.add_replica(vllm.url)
    comparison = Comparison(rig, replica, await rig.add_gateway(), await replica.engine(), states, memory)
    await comparison.when_idle(Samples())  # warms up both ways
    for _ in range(REPEATS):
        assert await comparison.when_idle(samples) == "InPlace"
    for _ in range(REPEATS):
        await comparison.under_load(samples)
    await comparison.gaps_by_policy(samples)
    await replica.server.stop()


async def measure_agent_memory(rig, vllm, states, stage, samples):
    """Runs an agent as a process of its own, and measures it from before it has any copy of the weights."""

    def added_bytes():
        return anonymous_bytes(agent.pid) - before + folder_bytes(stage)

    with Servers(rig, stage.parent) as servers:
        agent = await servers.agent(vllm.url, stage)
        before = anonymous_bytes(agent.pid)
        steps = enumerate(checkpoints.back_and_forth(states), start=1000)
        number, state = next(steps)
        await rig.publish(agent.replica, state, number)
        with peak_of(added_bytes, samples["agent_added_bytes"]):
            for number, state in itertools.islice(steps, MEMORY_SYNCS):
                assert (await rig.publish(agent.replica, state, number)).method == "InPlace"
    samples["model_bytes"].append(sum(tensor.nbytes for tensor in state.values()))


async def measure(samples):
    states = checkpoints.load_checkpoints()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        memory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        vllm = stack.enter_context(benchmark_vllm(folder, dtype="bfloat16"))
        async with Rig(folder, patience=300) as rig:
            await measure_swaps(rig, vllm, states, memory, samples)
            await measure_agent_memory(rig, vllm, states, memory / "stage", samples)


def run():
    samples = Samples()
    asyncio.run(measure(samples))

    medians = [name for name in samples if name.startswith("gap_") or name.endswith("_under_load")]
    figures = {
        "pause_vs_stock_reload": samples.ratio("pause_seconds", "stock_pause_seconds"),
        "landing_vs_stock_reload": samples.ratio("landing_seconds", "stock_landing_seconds"),
        "pause_vs_stock_reload_under_load": samples.ratio(
            "pause_seconds_under_load", "stock_pause_seconds_under_load"
        ),
        "gap_vs_stock_reload_under_load": samples.ratio(
            "gap_seconds_under_load", "stock_gap_seconds_under_load"
        ),
        "agent_memory_vs_model": samples.ratio("agent_added_bytes", "model_bytes"),
        **{name: samples.median(name) for name in medians},
    }
    return {"figures": figures, "method": METHOD, "samples": samples}
