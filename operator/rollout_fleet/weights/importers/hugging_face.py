"""Finds the files of a Hugging Face checkpoint, as people save them."""

from collections.abc import Iterable

import msgspec

from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.folder import MAX_SMALL_BYTES, Folder

SINGLE_NAME = "model.safetensors"
CONFIG_NAME = "config.json"
GENERATION_CONFIG_NAME = "generation_config.json"
_INDEX_NAME = "model.safetensors.index.json"
_NOT_THE_MODEL = (
    ".",
    "optimizer",
    "scheduler",
    "rng_state",
    "scaler",
    "adapter_",
    "trainer_state",
    "training_args",
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_THE_MODELS = (
    "config",
    "generation_config",
    "tokenizer",
    "vocab",
    "merges",
    "special_tokens",
    "chat_template",
)
_SIDE_SUFFIXES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def holds_only_an_adapter(folder: Folder) -> bool:
    """A whole model beside an adapter is what the folder stands for."""
    has_model = folder.has(_INDEX_NAME) or _names_ending(folder, (".safetensors",))
    return not has_model and any(name.startswith("adapter_") for name in folder.names())


def find_weight_files(folder: Folder) -> Iterable[str]:
    # transformers also prefers the single file, when a folder has both.
    if folder.has(SINGLE_NAME):
        return [SINGLE_NAME]
    if folder.has(_INDEX_NAME):
        text = folder.read_text(_INDEX_NAME)
        try:
            return sorted(set(msgspec.json.decode(text, type=_Index).weight_map.values()))
        except (ValueError, RecursionError) as error:
            raise IncompleteWeights(f"{folder}/{_INDEX_NAME} cannot be read: {error}.") from error

    if shards := _names_ending(folder, (".safetensors",)):
        if any("-of-" in name for name in shards):
            raise IncompleteWeights(f"{folder} has numbered shards but no {_INDEX_NAME}.")
        return shards
    if pickles := _names_ending(folder, _PICKLE_SUFFIXES):
        raise BadWeights(
            f"{folder}/{pickles[0]} is a pickle file, which is never loaded. Save the model as "
            "safetensors, as model.save_pretrained(folder) does."
        )
    raise IncompleteWeights(f"{folder} holds no .safetensors file.")


def find_side_files(folder: Folder) -> list[str]:
    """The configuration, the tokenizer and whatever else it takes to load the weights as a model."""
    names = _names_ending(folder, _SIDE_SUFFIXES)
    files = [name for name in names if not name.endswith(".index.json") and not (folder / name).names()]
    # A large log or a dead link lies in many a run's folder, and only the model's own files are missed.
    return [name for name in files if name.startswith(_THE_MODELS) or _is_small(folder.find(name))]


def _is_small(size: int | None) -> bool:
    return size is not None and size <= MAX_SMALL_BYTES


def _names_ending(folder: Folder, suffixes: tuple[str, ...]) -> list[str]:
    return [
        name for name in folder.names() if name.endswith(suffixes) and not name.startswith(_NOT_THE_MODEL)
    ]
