"""Whether real vLLM computes what the trainer does, as `begin` finds out."""

import copy
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from rollout_fleet import SyncFailed, WeightVersion
from rollout_fleet.client.trainer.weights_source import Source
from tests.support.generating import sample
from tests.support.models.tiny_llama import TOLERANCE, build_model, logprob_error, save_model, with_adapter
from tests.support.models.tiny_vision import save_vision_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
async def test_a_model_in_training_passes_the_default_probe(replica, fleet, tmp_path, dtype):
    model = AutoModelForCausalLM.from_pretrained(
        save_model(tmp_path / "model", 1), dtype=dtype, attention_dropout=0.5, use_cache=False
    )
    model.train().gradient_checkpointing_enable()

    await fleet.begin(model)

    assert "probe" in (await replica.agent_status()).last_swap.step_seconds


async def test_a_vision_model_in_training_passes_the_config_check_and_the_default_probe(
    rig, vision, tmp_path
):
    replica, fleet = await rig.add_replica(vision.url), await rig.add_gateway()
    folder = save_vision_model(tmp_path / "model", 1)
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").train()
    model.config.text_config.update({"pad_token_id": 3, "use_cache": False})

    await fleet.begin(model)

    assert "probe" in (await replica.agent_status()).last_swap.step_seconds


async def test_a_model_that_computes_otherwise_than_its_config_says_fails_the_default_probe(fleet):
    model = copy.deepcopy(build_model(1))
    model.model.rotary_emb.inv_freq /= 4

    with pytest.raises(SyncFailed, match="ProbeFailed"):
        await fleet.begin(model)


async def test_a_merged_peft_model_is_served_as_it_computes(fleet):
    model = with_adapter(build_model(1), 1)
    model.merge_adapter()
    await fleet.begin(model)
    model.unmerge_adapter()

    assert logprob_error(await sample(fleet), {WeightVersion(1, 0): model}) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("config.json", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_type is 'yarn'"),
        ("generation_config.json", {"eos_token_id": [1, 0]}, r"includes 0, .* stops at \[1\]"),
        ("tokenizer_config.json", {"eos_token": "<s>"}, r"is '<s>', .* stops at \['</s>'\]"),
        ("chat_template.jinja", "{{ messages }}", "chat_template"),
    ],
)
async def test_a_folder_is_held_against_what_the_engine_runs_with(fleet, tmp_path, name, change, fault):
    path = save_model(tmp_path / "model", 1) / name
    await fleet.begin(path.parent)
    path.write_text(change if isinstance(change, str) else json.dumps(json.loads(path.read_text()) | change))

    with pytest.raises(SyncFailed, match=f"not begun.*{fault}"):
        await fleet.begin(path.parent)


async def test_the_engine_and_a_trainer_take_the_same_samples_of_a_base(replica):
    layout = (await (await replica.engine()).describe()).layout
    samples = Source(with_adapter(build_model(0), 1), adapter=True).sample_base()

    assert len(layout.model.weight_samples) == 15
    assert layout.model.weight_samples.items() <= samples.items()
