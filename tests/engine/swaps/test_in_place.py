"""Deltas, written in place into real vLLM."""

import json

import pytest

from rollout_fleet import Probe, WeightVersion
from rollout_fleet.protocol.http import DTYPES_PATH
from tests.engine.vllm_process import spoil_weights
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, probe_of, stepped


async def fifty_deltas(rig, replica, fleet, family):
    """Returns the models by version, and a trajectory that ran throughout."""
    model = build_model(1, family)
    models = {WeightVersion(1, 0): model}
    first = await rig.publish(replica, model, 0)
    running = await start_generating(fleet, replica)
    for number in range(1, 51):
        models[WeightVersion(1, number)] = model = stepped(model)
        swap = await rig.publish(replica, model, number)
        assert swap.method == "InPlace"
        assert swap.bytes < first.bytes / 20
    await fleet.abort()
    (throughout,) = await running
    assert first.method == "Reload"
    assert len(set(throughout.versions)) > 10
    return models, throughout


@pytest.mark.parametrize(("engine", "family", "ranks"), [("vllm", "llama", 1), ("two_ranks", "qwen2", 2)])
async def test_after_50_deltas_logprobs_are_a_cold_models(rig, request, engine, family, ranks):
    replica = await rig.add_replica(request.getfixturevalue(engine).url, ranks=ranks)
    fleet = await rig.add_gateway()
    models, throughout = await fifty_deltas(rig, replica, fleet, family)
    last = await sample(fleet, max_tokens=32)

    assert logprob_error(last, models) < TOLERANCE
    assert logprob_error(last, {WeightVersion(1, 50): models[WeightVersion(1, 49)]}) > 10 * TOLERANCE
    assert logprob_error(throughout, models) < TOLERANCE


async def test_after_50_deltas_in_bfloat16_logprobs_equal_a_cold_starts_exactly(rig, start_vllm, tmp_path):
    with start_vllm(tmp_path, dtype="bfloat16", family="qwen3") as vllm:
        replica, fleet = await rig.add_replica(vllm.url), await rig.add_gateway()
        models, _ = await fifty_deltas(rig, replica, fleet, "qwen3")
        warm = await sample(fleet, max_tokens=32, temperature=0)
        await replica.server.stop()
        models[WeightVersion(1, 50)].save_pretrained(vllm.model)
        vllm.kill()
        await rig.add_replica(vllm.url)
        cold = await sample(await rig.add_gateway(), max_tokens=32, temperature=0)

    assert (warm.versions[-1], cold.versions[-1]) == (WeightVersion(1, 50), WeightVersion(0, 0))
    assert (warm.token_ids, warm.logprobs) == (cold.token_ids, cold.logprobs)


async def test_the_audit_finds_parameters_that_changed_behind_its_back(rig, replica, fleet, monkeypatch):
    monkeypatch.setattr("rollout_fleet.agent.supervisor.AUDIT_SECONDS", 0.2)
    model = stepped(build_model(0))
    await rig.publish(replica, model, 1)
    await spoil_weights(replica)

    assert "drifted" in (await replica.until(lambda agent_status: not agent_status.in_rotation)).activity
    assert logprob_error(await sample(fleet), {WeightVersion(1, 1): model}) < TOLERANCE


def permuted(model, name):
    state = model.state_dict()
    return state | {name: state[name].flip(0)}


async def test_permuted_weights_fail_their_probe_and_are_undone_in_place(rig, replica, fleet):
    first = stepped(build_model(0))
    second = stepped(first)
    await rig.publish(replica, first, 1, probe=probe_of(first))
    running = await start_generating(fleet, replica, max_tokens=300)
    wrong = await rig.write(
        permuted(second, "model.layers.0.self_attn.v_proj.weight"), 2, probe=probe_of(second)
    )
    await replica.offer(wrong)
    # With no copy of the first version to reload, only the undo can bring it back.
    record = replica.stage / f"copies/{(await replica.agent_status()).proven.digest}.json"
    record.write_text("")
    failure = (await replica.swap(wrong)).failures[wrong.id]
    (trajectory,) = await running

    assert failure.reason == "ProbeFailed"
    assert (await replica.agent_status()).in_rotation
    assert logprob_error(trajectory, {WeightVersion(1, 1): first}) < TOLERANCE
    assert (await rig.publish(replica, second, 3, probe=probe_of(second))).method == "InPlace"
    assert logprob_error(await sample(fleet), {WeightVersion(1, 3): second}) < TOLERANCE


async def test_a_probe_goes_ahead_of_the_requests_of_a_full_engine(rig, replica, fleet):
    running, model = await start_generating(fleet, replica, [5], group_size=36), stepped(build_model(0))
    await rig.publish(replica, model, 1, "Keep", probe_of(model))
    await fleet.abort()

    assert {trajectory.finish_reason for trajectory in await running} == {"abort"}


async def test_a_probe_that_the_engine_cannot_run_fails_the_version_and_restarts_nothing(rig, replica):
    update = await rig.write(stepped(build_model(0)), 1, probe=Probe([5, 10**6], [-1.0]))
    agent_status = await replica.swap(update)

    assert (agent_status.failures[update.id].reason, agent_status.in_rotation) == ("ProbeFailed", True)
    assert "vocabulary" in agent_status.failures[update.id].message


async def test_the_gateway_tells_the_dtype_of_every_tensor(fleet):
    dtypes = json.loads(await fleet._gateway.call("GET", DTYPES_PATH))

    assert dtypes == dict.fromkeys(build_model(0).state_dict(), "F32")
