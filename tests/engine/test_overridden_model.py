"""A fleet whose flags change its model's config and template, as the refusals of `begin` advise."""

import copy
import json

import pytest
from peft.helpers import rescale_adapter_scale
from transformers import AutoModelForCausalLM

from rollout_fleet import SyncFailed, WeightVersion
from tests.engine.vllm_process import running_vllm
from tests.support.generating import sample
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, save_model, with_adapter

YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0, "original_max_position_embeddings": 1024}
TEMPLATE = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    """This engine has two ranks, so the one that describes the model is not in the API server's process.

    It alone is not forked, so that the tier also covers the way in which a pod's vLLM starts its workers.
    """
    folder = tmp_path_factory.mktemp("overridden")
    (folder / "own.jinja").write_text(TEMPLATE)
    flags = [f"--hf-overrides={json.dumps({'rope_parameters': YARN})}", f"--chat-template={folder}/own.jinja"]
    with running_vllm(folder, 2, lora={"maxRank": 8}, extra_args=flags) as engine:
        yield engine


@pytest.fixture
async def replica(rig, vllm):
    return await rig.add_replica(vllm.url, ranks=2)


def with_yarn(seed):
    config = copy.deepcopy(build_model(seed).config)
    config.rope_parameters = dict(YARN)
    model = AutoModelForCausalLM.from_config(config).eval()
    model.load_state_dict(build_model(seed).state_dict())
    return model


async def test_a_trainer_with_the_same_overrides_is_served_truly(fleet, tmp_path):
    with pytest.raises(SyncFailed, match="rope_type is 'default', but the fleet's is 'yarn'"):
        await fleet.begin(build_model(1))
    with_yarn(1).save_pretrained(folder := save_model(tmp_path / "model", 1))
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    await fleet.begin(folder)

    assert logprob_error(await sample(fleet), {WeightVersion(1, 0): with_yarn(1)}) < TOLERANCE


async def test_an_adapter_is_served_at_its_live_scale_and_only_on_its_own_base(replica, fleet):
    with pytest.raises(SyncFailed, match="another base model"):
        await fleet.begin(with_adapter(with_yarn(1), 1), adapter=True)

    with rescale_adapter_scale(model := with_adapter(with_yarn(0), 1), 0.5):
        await fleet.begin(model, adapter=True)

        assert logprob_error(await sample(fleet), {WeightVersion(1, 0): model}) < TOLERANCE
    assert "probe" in (await replica.agent_status()).last_swap.step_seconds
