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
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.format.names import plain_names
from rollout_fleet.weights.format.tensor_file import read_tensors

T = TypeVar("T")

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
PREFIX = "base_model.model."
MAX_PATTERNS = 4096

_MATRIX = re.compile(r"(?P<module>.+)\.lora_(?P<matrix>[AB])(?:\.(?P<adapter>[^.]+))?\.weight")

# The keys of `alpha_pattern` are regular expressions, and an intricate one could take for ever to match.
# So a key may have only a few repeats, none of them nested, and few ways to match a name of bounded length.
_LITERALS = r"(?:[\w.|()\[\]-]|\\[.d])*"
_REPEAT = r"(?:\.\*|\\d\+)"
_PLAIN_PATTERN = re.compile(rf"\^?{_LITERALS}(?:{_REPEAT}{_LITERALS}){{0,3}}\$?")
_MAX_WAYS = 4096
_WAYS_PER_REPEAT = 16
_MAX_MODULE_NAME = 256

_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "fan_in_fan_out",
    "modules_to_save",
    "layer_replication",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "target_parameters",
    "arrow_config",
)
"""The options that make an adapter more than plain LoRA, if they are set at all."""
_SUPPORTED_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initializations change the base model's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_Patterns = Annotated[
    dict[Annotated[str, msgspec.Meta(max_length=512)], float], msgspec.Meta(max_length=MAX_PATTERNS)
]


class AdapterConfig(msgspec.Struct, frozen=True):
    """The fields of PEFT's configuration that decide each module's scale."""

    lora_alpha: float
    use_rslora: bool = False
    alpha_pattern: _Patterns | None = None

    @classmethod
    def read(cls, text: bytes, where: str) -> "AdapterConfig":
        """Returns the configuration in `text`. Raises BadWeights unless it describes plain LoRA."""
        try:
            fields = msgspec.json.decode(text, type=dict[str, Any])
            config = msgspec.json.decode(text, type=cls)
            for pattern in config.alpha_pattern or ():
                _check_pattern(pattern)
        except (ValueError, RecursionError, re.error) as error:
            raise BadWeights(f"{where} is not the configuration of a LoRA adapter: {error}.") from error
        if name := _find_unsupported(fields):
            raise BadWeights(
                f"{where} has {name}={fields[name]!r:.80}, and only plain LoRA can be served as "
                "an adapter. Merge it into the model, and publish that."
            )
        return config

    def scales(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, float]:
        """Returns each module's scale as PEFT works it out, by the name of the tensor that will hold it."""
        scales = {}
        patterns = [
            (re.compile(rf"(.*\.)?({key})$"), alpha) for key, alpha in (self.alpha_pattern or {}).items()
        ]
        for module in modules_of(shapes):
            if len(module) > _MAX_MODULE_NAME:
                raise BadWeights(f"The name of module {module:.80} has over {_MAX_MODULE_NAME} characters.")
            alpha = next((alpha for pattern, alpha in patterns if pattern.match(module)), self.lora_alpha)
            scales[module + SCALE] = alpha / self._divisor(shapes[module + A])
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
        """Returns what a module's alpha is divided by. A misshapen A, refused later, counts as rank 1."""
        rank = max(shape_of_a[0], 1) if shape_of_a else 1
        return math.sqrt(rank) if self.use_rslora else rank


def _find_unsupported(fields: Mapping[str, Any]) -> str | None:
    """Returns the first field that makes the adapter more than plain LoRA."""
    for name in _UNSUPPORTED:
        if fields.get(name):
            return name
    for name, values in _SUPPORTED_VALUES.items():
        if name in fields and fields[name] not in values:
            return name
    return None


def _check_pattern(pattern: str) -> None:
    """Raises ValueError or re.error unless the pattern is valid and quick to match."""
    # Choices in a row multiply the ways that a match has to try, as repeats do.
    choices = math.prod(part.count("|") + 1 for part in re.split(r"[()]", pattern))
    repeats = pattern.count("*") + pattern.count("+")
    if choices * _WAYS_PER_REPEAT**repeats > _MAX_WAYS or not _PLAIN_PATTERN.fullmatch(pattern):
        raise ValueError(f"the key {pattern!r} of alpha_pattern is too intricate; name the module")
    re.compile(pattern)


def read_adapter(folder: Folder) -> dict[str, RawTensor]:
    """Returns the tensors of an adapter that PEFT saved, with each module's scale added."""
    if folder.has("adapter_model.bin") and not folder.has(WEIGHTS_NAME):
        raise BadWeights(
            f"{folder}/adapter_model.bin is a pickle file, which is never loaded. Save it as safetensors."
        )
    config = AdapterConfig.read(folder.read_text(CONFIG_NAME), f"{folder}/{CONFIG_NAME}")
    stored = read_tensors(folder, WEIGHTS_NAME)
    if others := [name for name in stored if ".lora_" not in name]:
        raise BadWeights(f"{folder} also holds tensor {others[0]}, which is no part of a LoRA adapter.")

    tensors = adapter_tensors(stored.items())
    shapes = {name: tensor.spec.shape for name, tensor in tensors.items()}
    for name, scale in config.scales(shapes).items():
        data = np.frombuffer(struct.pack("<d", scale), np.uint8)
        tensors[name] = RawTensor.from_array(TensorSpec("F64", (1,)), data)
    return tensors


def adapter_tensors(tensors: Iterable[tuple[str, T]], active: str | None = None) -> dict[str, T]:
    """Returns each A and B by its plain name.

    A model may hold several adapters, and PEFT then puts the adapter's name in each tensor's. With `active`,
    only that adapter's are returned.
    """
    found = []
    for name, tensor in tensors:
        if match := _MATRIX.fullmatch(name):
            if active is None or match["adapter"] in (None, active):
                suffix = A if match["matrix"] == "A" else B
                found.append((match["module"] + suffix, tensor))
        elif ".lora_" in name:
            raise BadWeights(
                f"Tensor {name} is not the A or B of a linear layer. Merge the adapter into the model."
            )
    if not found:
        raise BadWeights("There is no LoRA tensor among these. Publish them as a whole model.")
    return plain_names(found, of_adapter=True)
