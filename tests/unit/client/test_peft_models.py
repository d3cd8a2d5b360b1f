"""A live PEFT model is published as what it computes at that moment."""

import copy

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from peft.helpers import rescale_adapter_scale
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from rollout_fleet.client.trainer.weights_source import Source
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.importers.peft import CONFIG_NAME, PREFIX, WEIGHTS_NAME
from tests.support.models.tiny_llama import build_model, with_adapter

TOKENS = torch.arange(2, 30)[None]


def assert_computes_the_same(model, published):
    plain = copy.deepcopy(build_model(0))
    outcome = plain.load_state_dict(dict(Source(published).pairs), strict=False)

    assert (set(outcome.missing_keys) - {"lm_head.weight"}, outcome.unexpected_keys) == (set(), [])
    assert torch.allclose(plain(TOKENS).logits, model(TOKENS).logits, atol=1e-4)
    assert not torch.allclose(plain(TOKENS).logits, build_model(0)(TOKENS).logits, atol=1e-2)


@pytest.mark.parametrize(
    "settings", [{}, {"use_dora": True}, {"modules_to_save": ["norm"]}, {"trainable_token_indices": [3, 4]}]
)
def test_a_merged_model_is_published_as_the_merged_model(settings):
    model = with_adapter(build_model(0), 1, **settings)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name or "tokens_delta" in name:
            parameter.data += 0.5
    model.merge_adapter()

    assert_computes_the_same(model, model)


def test_wrappers_and_other_kinds_of_adapter_make_no_difference():
    model = get_peft_model(copy.deepcopy(build_model(0)), IA3Config()).eval()
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data *= 2
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    model.merge_adapter()

    assert_computes_the_same(model, torch.nn.DataParallel(model))


def test_an_adapter_that_is_not_merged_is_refused_with_what_to_do():
    model = with_adapter(build_model(0), 1)
    model.merge_adapter()
    model.unmerge_adapter()
    for weights in (model, model.state_dict()):
        with pytest.raises(BadWeights, match=r"merge_adapter\(\).*adapter=True"):
            Source(weights)

    model.add_adapter("second", LoraConfig(target_modules=["q_proj"]))
    model.merge_adapter()
    Source(model)
    model.base_model.set_adapter(["default", "second"])
    model.merge_adapter(["default"])
    with pytest.raises(BadWeights, match="q_proj is not merged"):
        Source(model)


def scale_one_layer(model):
    model.base_model.model.model.layers[0].mlp.up_proj.set_scale("default", 3)
    return torch.no_grad()


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize(
    "rescale",
    [lambda model: rescale_adapter_scale(model, 0.5), scale_one_layer, PeftModel.disable_adapter],
    ids=["all layers", "one layer", "disabled"],
)
def test_an_adapter_and_its_export_have_the_live_scales(tmp_path, rescale, rslora):
    model = with_adapter(build_model(0), 1, use_rslora=rslora, rank_pattern={"v_proj": 2})
    with rescale(model):
        source, expected = Source(model, adapter=True), model(TOKENS).logits
    tensors = dict(source.pairs)
    scales = {name: tensors.pop(name).item() for name in list(tensors) if name.endswith(".lora_scale")}
    save_file({PREFIX + name: tensor for name, tensor in tensors.items()}, tmp_path / WEIGHTS_NAME)
    (tmp_path / CONFIG_NAME).write_bytes(source.side_files[CONFIG_NAME])

    exported = PeftModel.from_pretrained(copy.deepcopy(build_model(0)), tmp_path)

    assert torch.allclose(exported(TOKENS).logits, expected, atol=1e-4)
    for name, scale in scales.items():
        layer = exported.get_submodule(PREFIX + name.removesuffix(".lora_scale"))
        assert scale == pytest.approx(layer.scaling["default"])
