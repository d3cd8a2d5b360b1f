"""Measures what the gateway and the agent add to the cost of a request."""

import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import harmonic_mean

from rollout_fleet.protocol.engine import IDENTITY_HEADER, IDENTITY_PATH
from rollout_fleet.protocol.http import bearer
from rollout_fleet.runtime.network import open_session
from rollout_fleet.runtime.open_files import allow_open_files
from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.memory import anonymous_bytes
from tests.benchmarks.support.processes import Servers, cpu_seconds
from tests.benchmarks.support.real_engine import benchmark_vllm
from tests.benchmarks.support.samples import Samples
from tests.benchmarks.support.size import sized
from tests.support.processes import free_port
from tests.support.rig import API_KEY, Rig

ROUTER = "vllm-router==0.1.17"
STREAMS, STREAM_TOKENS, ROUNDS = sized((32, 48, 12), tiny=(4, 4, 1))
OPEN_STREAMS = sized(5000, tiny=50)
REPLY_TOKENS, REPLIES = sized((1024, 1024), tiny=(256, 64))
CPU_ROUNDS = sized(3, tiny=1)
KEY = bearer(API_KEY)
PROMPT = list(range(1000, 1200))
METHOD = (
    f"Gateway and agent are processes of their own. Throughput: {STREAMS} streams of {STREAM_TOKENS} tokens "
    f"on real vLLM with {checkpoints.MODEL} in float32, {ROUNDS} times each way in turn. Memory: what the "
    f"gateway adds for {OPEN_STREAMS} open streams with {len(PROMPT)}-token prompts, on a simulated engine. "
    f"CPU: the process's own time for {REPLIES} replies of {REPLY_TOKENS} tokens with logprobs, not "
    f"streamed, {STREAMS} at a time, from a simulated engine that takes no time for a step. The baseline is "
    f"{ROUTER} with its round-robin policy, which passes a reply on whole and so cannot continue it."
)


async def complete(session, url, body, headers=None):
    async with session.post(url + "/v1/completions", json=body, headers=KEY | (headers or {})) as response:
        answer = await response.read()
    assert response.ok and b'"length"' in answer, answer[-300:]


async def measure_throughput(servers, session, vllm, folder, samples):
    gateway = await servers.gateway(await servers.agent(vllm.url, folder / "stage"))
    async with session.get(vllm.url + IDENTITY_PATH) as response:
        identity = {IDENTITY_HEADER: await response.text()}
    body = {"prompt": [5, 6, 7], "max_tokens": STREAM_TOKENS, "ignore_eos": True, "stream": True}
    await complete(session, gateway.url, body)
    ways = [("direct", vllm.url), ("fleet", gateway.url)]
    for _ in range(ROUNDS):
        ways.reverse()  # the machine's speed drifts by more than the difference
        for name, url in ways:
            started = time.perf_counter()
            await asyncio.gather(*(complete(session, url, body, identity) for _ in range(STREAMS)))
            samples[f"{name}_tokens_per_second"].append(
                STREAMS * STREAM_TOKENS / (time.perf_counter() - started)
            )


async def measure_memory(servers, session, folder, samples):
    engine = await servers.module("tests.benchmarks.support.engine_server", step_seconds=2)
    agent = await servers.agent(engine.url, folder / "slow")
    gateway = await servers.gateway(agent)
    body = {"prompt": PROMPT, "max_tokens": 10_000, "stream": True}
    await complete(session, gateway.url, body | {"max_tokens": 1})
    before = {"gateway": anonymous_bytes(gateway.pid), "agent": anonymous_bytes(agent.pid)}

    async def open_stream():
        response = await session.post(gateway.url + "/v1/completions", json=body, headers=KEY)
        for _ in range(3):
            assert b"token_ids" in await response.content.readuntil(b"\n\n")
        return response

    streams = []
    while missing := OPEN_STREAMS - len(streams):
        streams += await asyncio.gather(*(open_stream() for _ in range(min(missing, 1000))))
    for name, process in (("gateway", gateway), ("agent", agent)):
        samples[f"{name}_kb_per_stream"].append(
            (anonymous_bytes(process.pid) - before[name]) / 1000 / len(streams)
        )
    for response in streams:
        response.close()


async def measure_cpu(servers, session, folder, samples):
    engine = await servers.module("tests.benchmarks.support.engine_server", step_seconds=0)
    agent = await servers.agent(engine.url, folder / "quick")
    gateway = await servers.gateway(agent)
    router = await servers.start(
        [install_router(), "--worker-urls", engine.url],
        policy="round_robin",
        log_level="error",
        prometheus_host="127.0.0.1",
        prometheus_port=free_port(),
    )
    body = {
        "model": "policy",
        "prompt": PROMPT,
        "max_tokens": REPLY_TOKENS,
        "logprobs": 0,
        "return_token_ids": True,
    }

    async def time_replies(name, front, replies, body, headers=None):
        async def client():
            for _ in range(replies // STREAMS):
                await complete(session, front.url, body, headers)

        await complete(session, front.url, body, headers)
        watched = {name: front} | ({f"agent_behind_{name}": agent} if front is gateway else {})
        before = {part: cpu_seconds(process) for part, process in watched.items()}
        await asyncio.gather(*(client() for _ in range(STREAMS)))
        for part, process in watched.items():
            spent = cpu_seconds(process) - before[part]
            samples[f"{part}_cpu_seconds_per_token"].append(spent / replies / REPLY_TOKENS)

    for _ in range(CPU_ROUNDS):
        await time_replies("router", router, REPLIES, body)
        await time_replies("gateway", gateway, REPLIES, body)
        await time_replies("gateway_not_continuing", gateway, REPLIES, body, {"X-Continuation": "off"})

    # One chunk for each token, as a real engine sends them.
    paced = await servers.module("tests.benchmarks.support.engine_server", step_seconds=0.01)
    agent = await servers.agent(paced.url, folder / "paced")
    gateway = await servers.gateway(agent)
    await time_replies("gateway_streaming", gateway, STREAMS, body | {"stream": True})


def install_router():
    folder = checkpoints.CACHE / "router" / ROUTER
    if not (folder / "bin/vllm-router").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "-qq", ROUTER], check=True)
    return folder / "bin/vllm-router"


async def measure(folder, samples):
    async with Rig(folder, patience=300) as rig, open_session() as session:
        for part in (measure_memory, measure_cpu):
            with Servers(rig, folder) as servers:
                await part(servers, session, folder, samples)
        with (
            Servers(rig, folder) as servers,
            benchmark_vllm(folder, cache="1G") as vllm,
        ):
            await measure_throughput(servers, session, vllm, folder, samples)


def run():
    samples = Samples()
    assert allow_open_files(3 * OPEN_STREAMS) == 3 * OPEN_STREAMS, "Raise the hard limit on open files."
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(Path(folder), samples))

    def per_token(name):
        return samples.median(f"{name}_cpu_seconds_per_token")

    figures = {
        "throughput_vs_direct": harmonic_mean(samples["fleet_tokens_per_second"])
        / harmonic_mean(samples["direct_tokens_per_second"]),
        "memory_kb_per_stream": samples.median("gateway_kb_per_stream"),
        "agent_memory_kb_per_stream": samples.median("agent_kb_per_stream"),
        "cpu_per_token_vs_vllm_router": per_token("gateway") / per_token("router"),
        "cpu_per_token_vs_vllm_router_not_continuing": per_token("gateway_not_continuing")
        / per_token("router"),
        "tokens_per_second_per_core": 1 / per_token("gateway"),
        "tokens_per_second_per_core_streamed": 1 / per_token("gateway_streaming"),
        "agent_tokens_per_second_per_core": 1 / per_token("agent_behind_gateway"),
        "agent_tokens_per_second_per_core_streamed": 1 / per_token("agent_behind_gateway_streaming"),
    }
    return {"figures": figures, "method": METHOD, "samples": samples}
