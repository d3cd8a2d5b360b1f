"""Deltas, written in place into real vLLM."""

from contextlib import ExitStack

import pytest

from rollout_fleet import WeightVersion
from tests.engine.vllm_process import running_vllm
from tests.support.engine_contract import sample, start_generating
from tests.support.tiny_llama import TOLERANCE, build_model, logprob_error, stepped


@pytest.mark.parametrize(("family", "tensor"), [("llama", 1), ("qwen2", 2), ("qwen3", 1)])
async def test_after_50_deltas_logprobs_are_a_cold_models(rig, request, tmp_path, family, tensor):
    with ExitStack() as stack:
        own = running_vllm(tmp_path, tensor, family=family)
        vllm = request.getfixturevalue("vllm") if family == "llama" else stack.enter_context(own)
        replica = await rig.add_replica(vllm.url, ranks=tensor)
        fleet = await rig.add_gateway()
        models = {WeightVersion(1, 0): (model := build_model(1, family))}
        first = await rig.publish(replica, model, 0)
        running = await start_generating(fleet, replica)
        for number in range(1, 51):
            models[WeightVersion(1, number)] = model = stepped(model)
            swap = await rig.publish(replica, model, number)
            assert (swap.method, swap.bytes < first.bytes / 20) == ("InPlace", True)
        last = await sample(fleet, max_tokens=32)
        await fleet.abort()
        (throughout,) = await running

    assert first.method == "Reload"
    assert logprob_error(last, models) < TOLERANCE
    assert logprob_error(last, {WeightVersion(1, 50): models[WeightVersion(1, 49)]}) > 10 * TOLERANCE
    assert len(set(throughout.versions)) > 10
    assert logprob_error(throughout, models) < TOLERANCE


async def test_the_audit_finds_parameters_that_changed_behind_its_back(rig, replica, fleet, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.supervisor.AUDIT_SECONDS", 0.2)
    model, engine = stepped(build_model(0)), await replica.engine()
    await rig.publish(replica, model, 1)
    async with engine.request("POST", "/collective_rpc", b'{"method": "reload_weights"}') as response:
        assert response.ok

    assert "drifted" in (await replica.until(lambda report: not report.in_rotation)).activity
    assert logprob_error(await sample(fleet), {WeightVersion(1, 1): model}) < TOLERANCE
