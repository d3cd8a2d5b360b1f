"""Checks the files beside a version's tensors against what the engine runs with.

A swap writes only tensors. The engine keeps the configuration, the end tokens and the chat template that it
started with, so a version that brings others would be served as something that it is not.
"""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from rollout_fleet.protocol.served_model import ServedModel
from rollout_fleet.weights.checkpoint import Checkpoint
from rollout_fleet.weights.checks.model_config import find_differences
from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.format.manifest import side_file_name
from rollout_fleet.weights.importers import peft
from rollout_fleet.weights.importers.hugging_face import CONFIG_NAME, GENERATION_CONFIG_NAME

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSOR_TEMPLATE = "chat_template.json"
CHECKED_FILES = (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    _TOKENIZER_CONFIG,
    _TEMPLATE,
    _PROCESSOR_TEMPLATE,
    peft.CONFIG_NAME,
)
_HUB_NAME = re.compile(r"\w[\w.-]*/([\w.-]+)")
_CURE = "Start the fleet on a spec.model that has it, or publish without it."
_SHOWN_DIFFERENCES = 5

Files = Mapping[str, bytes]


def check_checkpoint_files(checkpoint: Checkpoint, served: ServedModel | None) -> None:
    if served:
        check_model_files(_read_files(checkpoint), served)


def check_model_files(files: Files, served: ServedModel) -> None:
    checks: dict[str, Callable[[Files, ServedModel], None]] = {
        "configuration": _check_config,
        "end tokens": _check_stop_tokens,
        "chat template": _check_chat_template,
        "base model": _check_base_name,
    }
    for subject, check in checks.items():
        try:
            check(files, served)
        except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError) as error:
            raise BadWeights(
                f"The version states its {subject} in a form that Transformers does not write: {error}."
            ) from error


def _read_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    own, manifest = checkpoint.folders[0], checkpoint.manifest
    if manifest is None:
        return {name: own.read(name) for name in CHECKED_FILES if own.has(name)}
    # A file that lies with a base which the replica holds was checked with that base. A publisher has
    # compared an adapter's base by its values, which says more than its name does.
    stored = {
        name: side_file_name(content_hash)
        for name, content_hash in manifest.side_files.items()
        if name in CHECKED_FILES and name != peft.CONFIG_NAME
    }
    files = {}
    for name, file in stored.items():
        if holder := next((folder for folder in checkpoint.folders if folder.has(file)), None):
            files[name] = holder.read(file)
    return files


def _check_config(files: Files, served: ServedModel) -> None:
    if differences := find_differences(_parse(files, CONFIG_NAME), json.loads(served.config)):
        listed = "; ".join(
            f"{field} is {given!r:.80}, but the fleet's is {theirs!r:.80}"
            for field, given, theirs in differences[:_SHOWN_DIFFERENCES]
        )
        # People know this field by either name.
        alias = " (Transformers 4 calls rope_parameters rope_scaling.)" if "rope_parameters" in listed else ""
        raise BadWeights(
            f"The model's config changes its outputs from those of {served.name}: {listed}.{alias} Give both "
            "the same config. The fleet takes changes as --hf-overrides in spec.engine.extraArgs."
        )


def _check_stop_tokens(files: Files, served: ServedModel) -> None:
    """A version may name fewer than the fleet stops at, as does any model that was built from its config."""
    stops, in_config = set(served.stop_tokens), _end_ids(json.loads(served.config))
    # A module that was built from the fleet's config repeats its ids, even any that vLLM passes over.
    is_derived = _end_ids(_parse(files, GENERATION_CONFIG_NAME)) == in_config
    known = {GENERATION_CONFIG_NAME: in_config if is_derived else stops, CONFIG_NAME: stops | in_config}
    for name, ids in known.items():
        if others := _end_ids(_parse(files, name)) - ids:
            raise BadWeights(
                f"The eos_token_id in the version's {name} includes {min(others)}, but the fleet would "
                f"sample past that token: it stops at {sorted(served.stop_tokens)}. {_CURE}"
            )
    token = _parse(files, _TOKENIZER_CONFIG).get("eos_token")
    text = token["content"] if isinstance(token, dict) else token
    if text and any(served.stop_tokens.values()) and text not in served.stop_tokens.values():
        raise BadWeights(
            f"The eos_token in the version's {_TOKENIZER_CONFIG} is {text!r:.80}, but the fleet would sample "
            f"past that token: it stops at {list(served.stop_tokens.values())}. {_CURE}"
        )


def _end_ids(config: Mapping[str, Any]) -> set[int]:
    parts = (config, config.get("text_config") or {})
    named = (part.get("eos_token_id") for part in parts)
    listed = (ids if isinstance(ids, list) else [ids] for ids in named)
    return {token for ids in listed for token in ids if token is not None}


def _check_chat_template(files: Files, served: ServedModel) -> None:
    """Transformers prefers the Jinja file to the older places."""
    found: dict[str, Any]
    if _TEMPLATE in files:
        found = {_TEMPLATE: files[_TEMPLATE].decode("utf-8-sig", errors="replace")}
    else:
        found = {
            name: _parse(files, name).get("chat_template")
            for name in (_TOKENIZER_CONFIG, _PROCESSOR_TEMPLATE)
        }
    known = {_as_rendered(template) for template in served.chat_templates}
    for name, stated in found.items():
        templates = [each["template"] for each in stated] if isinstance(stated, list) else [stated]
        if any(template and _as_rendered(template) not in known for template in templates):
            raise BadWeights(
                f"The chat_template in the version's {name} is not the one that the fleet renders prompts "
                f"with. {_CURE} The fleet also takes one as --chat-template in spec.engine.extraArgs."
            )


def _as_rendered(template: str) -> str:
    """Jinja reads all line endings alike, and drops one at the end."""
    return template.replace("\r\n", "\n").removesuffix("\n")


def _check_base_name(files: Files, served: ServedModel) -> None:
    """Only names on the hub say which model they mean, and a mirror has another owner."""
    base = _parse(files, peft.CONFIG_NAME).get("base_model_name_or_path") or ""
    given, ours = _HUB_NAME.fullmatch(base), _HUB_NAME.fullmatch(served.name)
    if given and ours and given[1].lower() != ours[1].lower():
        raise BadWeights(
            f"The adapter's base_model_name_or_path is {base:.200}, but the fleet would apply it to "
            f"{served.name}. Use a fleet whose spec.model is its base, or merge it. If the two are the same "
            f"model, correct the name in {peft.CONFIG_NAME}."
        )


def _parse(files: Files, name: str) -> dict[str, Any]:
    """Python's own parser takes any encoding, and the `Infinity` that Transformers 4 writes."""

    def read_special_float(fields: dict[str, Any]) -> Any:
        return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields

    try:
        parsed = json.loads(files.get(name, b"{}"), object_hook=read_special_float)
    except (ValueError, RecursionError) as error:
        raise IncompleteWeights(f"The version's {name} cannot be read: {error}.") from error
    if not isinstance(parsed, dict):
        raise BadWeights(f"The version's {name} must hold a JSON object.")
    return parsed
