"""Reads a LoRA adapter as PEFT has it, in a model or in a folder."""

import math
import re
import statistics
import struct
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from rollout_fleet.tensors.adapters import SCALE, A, B, modules_of
from rollout_fleet.tensors.tensor import RawTensor, TensorSpec
from rollout_fleet.weights.errors import BadWeights
from rollout_fleet.weights.format.names import plain_names

T = TypeVar("T")

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
PREFIX = "base_model.model."
MAX_PATTERNS = 4096

_PART = re.compile(r"(.+)\.lora_([AB])(?:\.([^.]+))?\.weight")
_PLAIN_PATTERN = re.compile(
    r"\^?(?:[\w.|()\[\]-]|\\[.d])*(?:(?:\.\*|\\d\+)(?:[\w.|()\[\]-]|\\[.d])*){0,3}\$?"
)
"""Keys are regular expressions, and one with nested repeats could take for ever to match."""
_MAX_WAYS = 4096
_WAYS_PER_REPEAT = 16
_MAX_MODULE_NAME = 256
_UNSUPPORTED = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "fan_in_fan_out", "modules_to_save"),
    *("layer_replication", "alora_invocation_tokens", "trainable_token_indices", "target_parameters"),
    "arrow_config",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The others change the base model's weights too."""
_Patterns = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=512)], float], msgspec.Meta(max_length=MAX_PATTERNS)
]


class AdapterConfig(msgspec.Struct, frozen=True):
    lora_alpha: float
    use_rslora: bool = False
    alpha_pattern: _Patterns | None = None

    @classmethod
    def read(cls, text: bytes, where: str) -> "AdapterConfig":
        try:
            fields, config = (
                msgspec.json.decode(text, type=dict[str, Any]),
                msgspec.json.decode(text, type=cls),
            )
            for pattern in config.alpha_pattern or ():
                if not (_is_plain(pattern) and re.compile(pattern)):
                    raise ValueError(
                        f"the key {pattern!r} of alpha_pattern is too intricate; name the module"
                    )
        except (ValueError, RecursionError, re.error) as error:
            raise BadWeights(f"{where} is not the configuration of a LoRA adapter: {error}.") from error
        plain = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": _PLAIN_STARTS}
        unusual = [name for name in _UNSUPPORTED if fields.get(name)]
        unusual += [name for name, values in plain.items() if fields.get(name, values[0]) not in values]
        if unusual:
            raise BadWeights(
                f"{where} has {unusual[0]}={fields[unusual[0]]!r:.80}, and only plain LoRA can be served as "
                "an adapter. Merge it into the model, and publish that."
            )
        return config

    def scales(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, float]:
        """The third tensor of each module. Its rank is that of its A."""
        scales = {}
        patterns = [
            (re.compile(rf"(.*\.)?({key})$"), alpha) for key, alpha in (self.alpha_pattern or {}).items()
        ]
        for module in modules_of(shapes):
            if len(module) > _MAX_MODULE_NAME:
                raise BadWeights(f"The name of module {module:.80} has over {_MAX_MODULE_NAME} characters.")
            own = (alpha for pattern, alpha in patterns if pattern.match(module))
            scales[module + SCALE] = next(own, self.lora_alpha) / self._divisor(shapes[module + A])
        return scales

    def alphas_for(
        self, scales: Mapping[str, float], shapes: Mapping[str, tuple[int, ...]]
    ) -> dict[str, Any]:
        """Returns the fields of a configuration under which the modules have these scales."""
        alphas = {
            module: scales[module + SCALE] * self._divisor(shapes[module + A])
            for module in modules_of(shapes)
        }
        usual = statistics.mode(alphas.values())
        pattern = {module: alpha for module, alpha in alphas.items() if alpha != usual}
        return {"lora_alpha": usual, "alpha_pattern": pattern}

    def _divisor(self, shape_of_a: tuple[int, ...]) -> float:
        rank = max((*shape_of_a[:1], 1))
        return math.sqrt(rank) if self.use_rslora else rank


def _is_plain(pattern: str) -> bool:
    """Choices in a row multiply the ways that a match has to try, as repeats do."""
    choices = math.prod(part.count("|") + 1 for part in re.split(r"[()]", pattern))
    repeats = pattern.count("*") + pattern.count("+")
    return choices * _WAYS_PER_REPEAT**repeats <= _MAX_WAYS and bool(_PLAIN_PATTERN.fullmatch(pattern))


def adapter_tensors(tensors: Iterable[tuple[str, T]], active: str | None = None) -> dict[str, T]:
    """Each A and B by its plain name. In a model, PEFT puts the name of the adapter in each."""
    found = []
    for name, tensor in tensors:
        if part := _PART.fullmatch(name):
            if active is None or part[3] in (None, active):
                found.append((part[1] + (A if part[2] == "A" else B), tensor))
        elif ".lora_" in name:
            raise BadWeights(
                f"Tensor {name} is not the A or B of a linear layer. Merge the adapter into the model."
            )
    if not found:
        raise BadWeights("There is no LoRA tensor among these. Publish them as a whole model.")
    return plain_names(found, of_adapter=True)


def with_scales(tensors: Mapping[str, RawTensor], config: AdapterConfig) -> dict[str, RawTensor]:
    scales = config.scales({name: tensor.spec.shape for name, tensor in tensors.items()})
    packed = {name: np.frombuffer(struct.pack("<d", scale), np.uint8) for name, scale in scales.items()}
    return {
        **tensors,
        **{name: RawTensor.from_array(TensorSpec("F64", (1,)), data) for name, data in packed.items()},
    }
