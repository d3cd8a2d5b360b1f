"""Data parallelism, and a tiny Qwen3 MoE, on real vLLM."""

import asyncio

from safetensors.torch import load_file, save_file

from rollout_fleet import WeightVersion
from tests.engine.test_direct_transfer import Broadcaster
from tests.engine.vllm_process import running_vllm
from tests.support.engine_contract import PROMPT
from tests.support.tiny_llama import TOLERANCE, build_model, logprob_error, save_model, stepped


async def assert_serves(fleet, number, model):
    """With enough requests at once for each copy of the model to get some."""
    (group,) = await fleet.generate(PROMPT, group_size=8, max_tokens=16, ignore_eos=True)

    assert max(logprob_error(each, {WeightVersion(1, number): model}) for each in group) < TOLERANCE
    assert len({tuple(each.sampled_ids) for each in group}) == 8


async def broadcast(run, model):
    trainer = await asyncio.to_thread(Broadcaster, run.direct_transfer())
    await asyncio.to_thread(trainer.send, dict(model.named_parameters()))


async def test_both_copies_of_a_data_parallel_replica_take_each_version(rig, tmp_path):
    with running_vllm(tmp_path, spread={"data": 2}) as vllm:
        replica, fleet = await rig.add_replica(vllm.url, ranks=2), await rig.add_gateway()
        run = await rig.begin(fleet, build_model(1))
        await (await run.publish(model := stepped(build_model(1)), 1)).wait()
        report = await replica.report()
        await assert_serves(fleet, 1, model)
        await broadcast(run, build_model(2))
        await assert_serves(fleet, 2, build_model(2))

        async with (await replica.engine()).request("GET", "/metrics", b"") as response:
            counts = [
                line
                for line in (await response.text()).splitlines()
                if line.startswith("vllm:generation_tokens_total")
            ]
    assert (report.slots, report.last_swap.method) == (64, "InPlace")
    assert [float(line.split()[1]) > 0 for line in counts] == [True, True]


async def test_a_model_with_fused_experts_takes_them_one_by_one_too(rig, tmp_path):
    models = [build_model(seed, "qwen3_moe") for seed in range(4)]
    base = save_model(tmp_path / "fused", 0, family="qwen3_moe")
    save_file(
        {name: each.detach() for name, each in models[0].named_parameters()}, base / "model.safetensors"
    )
    models[2].save_pretrained(one_by_one := tmp_path / "one by one")
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(base / "model.safetensors")
    assert "model.layers.0.mlp.experts.3.up_proj.weight" in load_file(one_by_one / "model.safetensors")

    with running_vllm(tmp_path, 2, model=base) as vllm:
        await rig.add_replica(vllm.url, ranks=2)
        run = await rig.begin(fleet := await rig.add_gateway(), models[1])
        await assert_serves(fleet, 0, models[1])
        await (await run.publish(one_by_one, 1)).wait()
        await assert_serves(fleet, 1, models[2])
        await broadcast(run, models[3])
        await assert_serves(fleet, 2, models[3])
