"""What a trainer hands the client: prompts and models."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from rollout_fleet import Fleet, FleetError, WeightVersion
from rollout_fleet.client.publish.options import check_sync
from rollout_fleet.client.sampling.parameters import as_prompts
from tests.support.contents import bytes_of, copy_of
from tests.support.models.toy_tokens import cold_tokens

CHAT = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("Hi", ["Hi"]),
        ([1, 2], [[1, 2]]),
        (CHAT, [CHAT]),
        ([], []),
        (iter(["Hi", (1, np.int64(2)), CHAT]), ["Hi", [1, 2], CHAT]),
        (torch.tensor([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        ([np.array([1, 2])], [[1, 2]]),
    ],
)
def test_prompts_in_any_usual_form(given, expected):
    assert as_prompts(given) == expected


@pytest.mark.parametrize(
    "given", [["Hi", ""], ["Hi", []], ["Hi", None], ["Hi", [1.5]], ["Hi", [{"text": "Hi"}]]]
)
def test_a_bad_prompt_is_named(given):
    with pytest.raises(ValueError, match="Prompt 1 must be"):
        as_prompts(given)


async def test_a_trajectorys_lists_line_up(fleet):
    (group,) = await fleet.generate([[4, 5]], group_size=2, max_tokens=3)
    trajectory = group[1]

    assert (group.prompt, len(group)) == ([4, 5], 2)
    assert trajectory.token_ids == [4, 5, *cold_tokens(0, 3)]
    assert trajectory.loss_mask == [False, False, True, True, True]
    assert trajectory.logprobs == [0, 0, *(-token / 50_000 for token in cold_tokens(0, 3))]
    assert trajectory.versions == [None, None, *[WeightVersion(0, 0)] * 3]


async def test_a_misspelt_sampling_parameter_is_not_ignored(fleet):
    with pytest.raises(TypeError, match="temprature"):
        await fleet.generate("Hi", temprature=0.5)


@pytest.mark.parametrize(
    ("version", "options", "cause"),
    [
        (-1, {}, "version is -1"),
        (1.5, {}, "integer"),
        (1, {"in_flight_policy": "keep"}, "'Recompute', 'Keep'"),
        (1, {"max_paused": "half"}, "max_paused is 'half'"),
        (1, {"policy": "Keep"}, "no option 'policy'"),
    ],
)
def test_bad_sync_arguments_are_refused_before_anything_is_written(version, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        check_sync(version, options)


def test_a_connection_by_url_says_what_needs_kubernetes():
    with Fleet.connect(url="http://127.0.0.1:1") as fleet, pytest.raises(FleetError, match="fleet's name"):
        fleet.pause()


def test_a_wrapped_module_is_published_under_plain_names_with_a_tied_head_once():
    model = torch.nn.ModuleDict(
        {"embed": torch.nn.Embedding(3, 2), "lm_head": torch.nn.Linear(2, 3, bias=False)}
    )
    wrapped = torch.nn.ModuleDict({"module": torch.nn.ModuleDict({"_orig_mod": model})})
    assert copy_of(wrapped).tensors.tensor_specs.keys() == {"embed.weight", "lm_head.weight"}

    model.lm_head.weight = model.embed.weight
    assert copy_of(wrapped).tensors.tensor_specs.keys() == {"embed.weight"}


def test_a_transposed_tensor_is_published_in_row_order():
    weight = torch.arange(6, dtype=torch.uint8).reshape(2, 3).t()

    assert list(bytes_of(copy_of({"weight": weight}).tensors)["weight"]) == [0, 3, 1, 4, 2, 5]


@pytest.mark.parametrize("given", ["state dict", "iterator", "folder"])
def test_masters_are_cast_to_the_engines_dtype_for_each_tensor(tmp_path, given):
    masters = {"large": torch.randn(2**20 + 3), "norm": torch.randn(3), "half": torch.ones(2).half()}
    served = masters | {"large": masters["large"].bfloat16()}
    save_file(masters, tmp_path / "model.safetensors")
    model = {"state dict": masters, "iterator": iter(masters.items()), "folder": str(tmp_path)}[given]
    copied = copy_of(model, {"large": "BF16", "norm": "F32", "half": "F32"}).tensors

    assert (copied.tensor_specs, copied.hash()) == (
        copy_of(served).tensors.tensor_specs,
        copy_of(served).tensors.hash(),
    )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("/weights/step-1", "does not exist"),
        (7, "not a int"),
        ({}, "no tensors"),
        ({"model": {"weight": 1}}, "model is a dict"),
        ({"weight": torch.empty(2, device="meta")}, "has no data"),
    ],
)
def test_what_is_no_model_is_refused(model, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        copy_of(model)
