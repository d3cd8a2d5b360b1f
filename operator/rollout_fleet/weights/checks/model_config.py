"""Compares two Transformers configurations by what they compute, however each release spells it.

Every field that both sides state is compared, except those that are known not to change the outputs. So a
setting of a model family that is newer than this file is still covered.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_HARMLESS = re.compile(
    "|".join(
        (
            # Where the model came from. The tensors' own names and shapes are checked elsewhere.
            r"^_|^(architectures|auto_map|model_type|name_or_path|tokenizer_class)$|version|dtype|quantiz",
            r"vocab_size|^tie_|label|^problem_type$|^task_specific_params$",
            # How it is trained.
            r"drop(?!_vision)|^init|_init$|_init_|loss|jitter|noise|checkpointing|^summary_|nextn|mtp",
            # How it is run, and what a call returns.
            r"^output_(attentions|hidden_states|router_logits|scores|logits|past)$|^return_",
            r"cache|implementation|kernels$|flash|^use_mem_eff|_tp$|_plan$|^ep_size$",
            r"chunk_size_feed_forward|^(mamba_)?chunk_size$|^(num_)?logits_to_keep$|^is_decoder$",
            # How it is sampled. The fleet takes that from each request.
            r"^(bos|eos|pad|sep|decoder_start|forced_\w+)_token_id$|^(temperature|top_k|top_p|do_sample)$",
            r"^(max|min)_length$|penalty$|^num_beams$",
            # How long a sequence may be. Where RoPE depends on this, it is among RoPE's own fields.
            r"max_position_embeddings$|^(max_seq_len|seq_length|model_max_length)$",
        )
    )
)
"""The fields that do not change what a model computes."""
_NULL_MEANS_OFF = re.compile(r"sliding_window$|softcap|clip_qkv|attention_chunk_size|^rope_parameters\.")
"""The fields that null switches off. In any other it stands for a default, which the other side may state."""

_SYNONYMS = {
    "swish": "silu",
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_python_tanh"), "gelu_pytorch_tanh"),
    "attention": "full_attention",
    "mamba": "linear_attention",
    **dict.fromkeys(
        ("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), "indexed_attention"
    ),
}
_ROPE_TYPES = {
    **dict.fromkeys(("mrope", "axial"), "default"),
    "su": "longrope",
    # vLLM gives YaRN these names in a model's configuration while it builds the model.
    **dict.fromkeys(("deepseek_yarn", "deepseek_llama_scaling", "telechat3-yarn"), "yarn"),
}
_SCALING_DEFAULTS: dict[str, dict[str, Any]] = {
    "yarn": {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": None, "mscale_all_dim": None},
    "longrope": {"attention_factor": None},
}
_ORIGINAL_LENGTH = "original_max_position_embeddings"
_ROPE_FIELDS = ("rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor")
_FULL = "full_attention"
_SLIDING = "sliding_attention"


class Difference(NamedTuple):
    """A field that has one value in a version's configuration, and another in the served model's."""

    field: str
    given: object
    served: object


def find_differences(given: Mapping[str, Any], served: Mapping[str, Any]) -> list[Difference]:
    """Returns the fields in which `given` computes something else than `served`."""
    served_settings = dict(_settings(served))
    differences = []
    for field, value in dict(_settings(given)).items():
        if field not in served_settings or _is_same(value, served_settings[field]):
            continue
        is_left_to_default = None in (value, served_settings[field]) and not _NULL_MEANS_OFF.search(field)
        if not is_left_to_default:
            differences.append(Difference(field, value, served_settings[field]))
    return differences


def _settings(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting under one name. Some releases nest the text model's fields, and some do not."""
    fields = {**config, **(config.get("text_config") or {})}
    fields.pop("text_config", None)
    for name, value in _rope_settings(fields):
        yield prefix + name, value
    if fields.get("use_sliding_window") is False or fields.get("sliding_window") == 0:
        fields |= {"sliding_window": None, "max_window_layers": None}
    for name, value in fields.items():
        if name in _ROPE_FIELDS or _HARMLESS.search(name):
            continue
        if isinstance(value, dict):
            yield from _settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _rope_settings(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields RoPE's settings under the names that Transformers 5 has for them, in `rope_parameters`.

    Transformers 4 has `rope_scaling` and `rope_theta` at the top level instead.
    """
    if config.keys().isdisjoint(_ROPE_FIELDS):
        return
    stated = {**(config.get("rope_parameters") or {})}
    if config.get("rope_scaling"):
        stated.pop("rope_type", None)
        stated = {**stated, **config["rope_scaling"]}
    by_layer_type = {name: value for name, value in stated.items() if isinstance(value, dict)}
    if not by_layer_type:
        by_layer_type = {_FULL: stated}
        if "rope_local_base_freq" in config:
            by_layer_type[_SLIDING] = {"rope_theta": config["rope_local_base_freq"]}
    for layer_type, rope in by_layer_type.items():
        prefix = "rope_parameters." if layer_type == _FULL else f"rope_parameters.{layer_type}."
        for name, value in _with_defaults(rope, config).items():
            yield prefix + name, value


def _with_defaults(stated: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns one layer type's RoPE parameters, with all that Transformers would fill in."""
    top_level = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    rope = {name: value for name, value in (*top_level.items(), *stated.items()) if value is not None}
    kind = rope.pop("rope_type", rope.pop("type", "default"))  # `type` is the same field's older name.
    kind = _ROPE_TYPES.get(kind, kind)
    length = config.get("max_position_embeddings")
    original = config.get(_ORIGINAL_LENGTH) or rope.get(_ORIGINAL_LENGTH) or length

    if kind == "default" or (kind == "linear" and rope.get("factor") == 1):
        rope.pop("factor", None)
        kind = "default"
    elif kind == "dynamic" and length:
        rope["max_position_embeddings"] = length
    elif kind in ("yarn", "longrope", "llama3") and original:
        rope[_ORIGINAL_LENGTH] = original
        rope.setdefault("factor", (length or original) / original)
    if kind == "yarn" and not rope.get("mscale_all_dim") and rope.get("factor", 0) >= 1:
        rope.setdefault("attention_factor", 0.1 * math.log(rope["factor"]) + 1)
    return {"rope_type": kind} | _SCALING_DEFAULTS.get(kind, {}) | rope


def _is_same(one: Any, other: Any) -> bool:
    """Returns whether two values of a field mean the same."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, str) and isinstance(other, str):
        return _SYNONYMS.get(one, one) == _SYNONYMS.get(other, other)
    if isinstance(one, int | float) and isinstance(other, int | float):
        # Some configurations hold numbers that have been through float32.
        return math.isclose(one, other, rel_tol=1e-6) or (math.isnan(one) and math.isnan(other))
    return bool(one == other)
