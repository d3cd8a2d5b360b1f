"""The command line and environment of a fleet's vLLM."""

import json

from rollout_fleet.api.rollout_replica import RolloutReplicaSpec
from rollout_fleet.protocol.engine import ENGINE_PORT

# vLLM's default block size on the CPU is so large that short prompts never hit the cache.
_CPU_FLAGS = ("--kv-cache-memory-bytes=1G", "--block-size=32")
_CPU_ENVIRONMENT = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    # Even an eager engine would compile its sampler, and hold up the first request for half a minute.
    "TORCH_COMPILE_DISABLE": "1",
    # Unless this is set, to anything, each data-parallel rank needs a NUMA node of its own.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
}
_NO_MEDIA_HOST = "none, until spec.engine.allowedMediaHosts lists some"
"""vLLM takes an empty list to allow every host. No host has this name, and vLLM's refusal quotes it."""


def build_engine_args(name: str, spec: RolloutReplicaSpec, port: int = ENGINE_PORT) -> list[str]:
    """What follows `vllm serve`. The last of two flags wins, so defaults go first."""
    engine, parallelism = spec.engine, spec.parallelism
    optional = {
        "max-model-len": engine.max_model_len,
        "max-num-seqs": engine.max_num_seqs,
        "gpu-memory-utilization": engine.gpu_memory_utilization,
        "revision": engine.revision,
        "max-lora-rank": engine.lora and engine.lora.max_rank,
        "weight-transfer-config": engine.weight_transfer and json.dumps({"backend": engine.weight_transfer}),
    }
    switches = {
        "enforce-eager": engine.enforce_eager or engine.device == "cpu",
        "trust-remote-code": engine.trust_remote_code,
        "enable-prefix-caching": engine.prefix_caching,
        "no-enable-prefix-caching": not engine.prefix_caching,
        "enable-expert-parallel": parallelism.expert,
        "enable-lora": engine.lora is not None,
        "enable-sleep-mode": engine.device == "cuda" and engine.can_sleep,
    }
    return [
        spec.model,
        "--generation-config=vllm",
        *("--allowed-media-domains", *(engine.allowed_media_hosts or [_NO_MEDIA_HOST])),
        "--disable-uvicorn-access-log",
        *(_CPU_FLAGS if engine.device == "cpu" else ()),
        # No sync brings a speculative draft model, so a sleep must not drop it.
        *(("--sleep-preserve-parameter-names=draft.*",) if switches["enable-sleep-mode"] else ()),
        *engine.extra_args,
        *(f"--{flag}={value}" for flag, value in optional.items() if value is not None),
        *(f"--{flag}" for flag, on in switches.items() if on),
        f"--dtype={engine.dtype}",
        f"--logprobs-mode={engine.logprobs_mode}",
        f"--tensor-parallel-size={parallelism.tensor}",
        f"--pipeline-parallel-size={parallelism.pipeline}",
        f"--data-parallel-size={parallelism.data}",
        "--api-server-count=1",  # the agent is bound to one process
        *("--served-model-name", name, spec.model),
        "--host=127.0.0.1",
        f"--port={port}",
        "--scheduling-policy=priority",  # so that a probe goes first; equal requests keep their order
        "--enable-scale-out",
        "--enable-prompt-tokens-details",
        "--worker-extension-cls=rollout_fleet.plugin.worker.extension.FleetWorker",
        "--middleware=rollout_fleet.plugin.server.quick_pause.QuickPause",
        "--middleware=rollout_fleet.plugin.server.early_spans.EarlySpans",
        "--middleware=rollout_fleet.plugin.server.all_ranks.AllRanks",
        *(("--middleware=rollout_fleet.plugin.server.adapted.AdaptedRequests",) if engine.lora else ()),
        # The last middleware is the outermost, so this one guards all others.
        "--middleware=rollout_fleet.plugin.server.identity.EngineIdentity",
    ]


def build_engine_environment(spec: RolloutReplicaSpec) -> dict[str, str]:
    environment = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",  # vLLM checks only the first host against its list
    }
    if spec.parallelism.nodes == 1:
        # What ranks exchange includes pickle, so it leaves the pod only if it must.
        environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    else:
        environment["GLOO_SOCKET_IFNAME"] = "eth0"
    if spec.engine.device == "cpu":
        environment |= _CPU_ENVIRONMENT
        if spec.parallelism.ranks == 1:
            environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # saves a process and its memory
    return environment
