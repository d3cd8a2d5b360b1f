"""Whatever an adapter's configuration holds, it gives PEFT's scales or is refused as bad weights."""

import json
import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.importers.peft import AdapterConfig
from tests.unit.parsers.fuzzing import REFUSED, fuzz, outcome

pytestmark = pytest.mark.timeout(60)

MODULE = "model.layers.0.self_attn.q_proj"
RANK = 2


def scale_of(text, module=MODULE):
    (scale,) = AdapterConfig.read(text, "config").scales({f"{module}.lora_A.weight": (RANK, 4)}).values()
    return scale


def with_pattern(key):
    return json.dumps({"lora_alpha": 1, "alpha_pattern": {key: 4}}).encode()


def test_a_configuration():
    config = {"peft_type": "LORA", "lora_alpha": 6, "use_rslora": True, "alpha_pattern": {"q_proj": 2}}
    plain_lora = {"bias": "none", "use_dora": False, "init_lora_weights": True}

    assert fuzz(scale_of, config | plain_lora, BadWeights) == 2 / RANK**0.5


HARMLESS_PARTS = ["a", ".", "-", "q_proj", "self_attn"]
OTHER_PARTS = [*"()[]|^$\\", ".*", r"\d+", "(.|.)" * 20, "(" * 250, ")" * 250]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.lists(st.sampled_from(HARMLESS_PARTS)) | st.lists(st.sampled_from(HARMLESS_PARTS + OTHER_PARTS)))
@example(["self_attn", ".", "q_proj"])
def test_a_key_of_alpha_pattern_matches_as_in_peft_unless_it_is_intricate(parts):
    key = "".join(parts)
    scale = outcome(scale_of, with_pattern(key), BadWeights)

    if scale is REFUSED:
        assert not set(parts).issubset(HARMLESS_PARTS)
    else:
        alpha = 4 if re.match(rf"(.*\.)?({key})$", MODULE) else 1
        assert scale == alpha / RANK


def test_a_pattern_is_refused_if_matching_it_could_take_for_ever():
    assert scale_of(with_pattern(r"layers\.(0|1|2|3)\..*(q|k|v)_proj")) == 4 / RANK
    with pytest.raises(BadWeights, match="too intricate"):
        scale_of(with_pattern("(.|.)" * 13 + "x"))
    with pytest.raises(BadWeights, match="over 256 characters"):
        scale_of(with_pattern(".*.*.*x"), "." * 257)
