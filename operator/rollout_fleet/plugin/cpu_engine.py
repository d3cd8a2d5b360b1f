"""Makes up for two things that vLLM leaves out on the CPU."""

from typing import Any


def allocate_stage_input(worker: Any) -> None:
    """vLLM does so in its warm-up, which an eager CPU engine skips. Its first request would then end it."""
    runner, parallel = worker.model_runner, worker.parallel_config
    is_later_stage = worker.rank >= parallel.world_size // parallel.pipeline_parallel_size
    if is_later_stage and worker.device.type == "cpu" and getattr(runner, "intermediate_tensors", 0) is None:
        runner.intermediate_tensors = worker.get_model().make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=worker.model_config.dtype, device=worker.device
        )


def repack_experts_at_next_load(worker: Any) -> None:
    """vLLM packs experts only when it makes their kernel, and a reload keeps the kernel."""
    if worker.device.type == "cpu":
        for method in (getattr(layer, "quant_method", None) for layer in worker.get_model().modules()):
            if type(method).__name__ == "UnquantizedFusedMoEMethod":
                method.moe_kernel = None  # type: ignore[union-attr]
