"""LoRA adapters on real vLLM, in an engine of two pipeline stages with two ranks each."""

import pytest

from rollout_fleet import WeightVersion
from tests.support.generating import sample, start_generating
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, with_adapter

BASE = WeightVersion(0, 0)


@pytest.fixture(scope="module")
def vllm(start_vllm, tmp_path_factory):
    with start_vllm(
        tmp_path_factory.mktemp("lora"), 2, spread={"pipeline": 2}, lora={"maxRank": 8}
    ) as engine:
        yield engine


@pytest.fixture
async def replica(rig, vllm):
    return await rig.add_replica(vllm.url, ranks=4)


async def test_a_new_adapter_reads_no_older_cache_and_relabels_running_requests(rig, replica, fleet):
    base = build_model(0)
    models = {
        BASE: base,
        WeightVersion(1, 1): with_adapter(base, 1),
        WeightVersion(1, 2): with_adapter(base, 2, r=8, target_modules=["k_proj", "o_proj"], use_rslora=True),
        WeightVersion(1, 3): with_adapter(base, 3, rank_pattern={"up_proj": 2}, alpha_pattern={"v_proj": 3}),
    }
    running = await start_generating(fleet, replica)
    for version in list(models)[1:]:
        swap = await rig.publish(replica, models[version], version.version, adapter=True)
        after = await sample(fleet, extra_body={"model": "policy"})

        assert (swap.method, swap.bytes < 100_000) == ("Adapter", True)
        assert (after.versions[-1], after.metadata["cached_tokens"]) == (version, 0)
        assert logprob_error(after, models) < TOLERANCE < logprob_error(after, {version: base})
    await fleet.abort()
    (throughout,) = await running
    assert set(throughout.versions) == {None, *models}
    assert logprob_error(throughout, models) < TOLERANCE


async def test_the_base_models_name_gives_the_weights_without_the_adapter(rig, replica, fleet, vllm):
    base, named = build_model(0), {"extra_body": {"model": vllm.model}}
    await rig.publish(replica, with_adapter(base, 1), 1, adapter=True)
    running = await start_generating(fleet, replica, **named)
    await rig.publish(replica, adapted := with_adapter(base, 2), 2, adapter=True)
    policy, reference = await sample(fleet), await sample(fleet, **named)
    await fleet.abort()

    assert logprob_error(policy, {WeightVersion(1, 2): adapted}) < TOLERANCE
    for trajectory in (reference, *await running):
        assert set(trajectory.versions) == {None, BASE}
        assert logprob_error(trajectory, {BASE: base}) < TOLERANCE
    await rig.publish(replica, build_model(3), 3)
    assert logprob_error(await sample(fleet, **named), {WeightVersion(1, 3): 3}) < TOLERANCE


@pytest.mark.parametrize("level", [1, 2])
async def test_a_peft_folder_is_served_and_comes_back_after_a_sleep(rig, replica, fleet, level):
    (model := with_adapter(build_model(0), 4)).save_pretrained(rig.store / "4")
    await replica.swap(rig.update(4))
    await replica.sleep(level)
    await replica.wake()

    assert logprob_error(await sample(fleet), {WeightVersion(1, 4): model}) < TOLERANCE


async def test_an_adapter_is_never_put_on_other_weights_than_its_run_has_published(rig, replica, fleet):
    adapted = with_adapter(build_model(0), 1)
    await rig.publish(replica, build_model(0), 0)
    await rig.publish(replica, adapted, 1, adapter=True)
    await rig.publish(replica, build_model(2), 2)
    refused = await rig.write(adapted, 3, adapter=True)

    assert "applies to spec.model" in (await replica.swap(refused)).failures[refused.id].message
    assert logprob_error(await sample(fleet), {WeightVersion(1, 2): 2}) < TOLERANCE
    await replica.swap(rig.update(4, uri=refused.uri, version=WeightVersion(2, 1)))
    assert logprob_error(await sample(fleet), {WeightVersion(2, 1): adapted}) < TOLERANCE


@pytest.mark.parametrize(
    ("rename", "settings", "fault"),
    [("model.", {}, "no linear layer of the fleet's model"), ("", {"r": 16}, "lora.maxRank is 8")],
)
async def test_an_adapter_that_does_not_fit_is_refused_before_any_pause(
    rig, replica, rename, settings, fault
):
    model = with_adapter(build_model(0), 1, **settings)
    state = {name.replace("layers.", f"{rename}layers."): each for name, each in model.state_dict().items()}
    update = await rig.write(state, 1, adapter=model.peft_config["default"])

    assert fault in (await replica.offer(update)).failures[update.id].message
