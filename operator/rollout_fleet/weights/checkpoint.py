"""Opens a folder of weights: a published version, or a Hugging Face checkpoint as people save them."""

import codecs
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rollout_fleet.weights.errors import BadWeights, IncompleteWeights
from rollout_fleet.weights.manifest import MANIFEST_NAME, TensorRecord, VersionManifest, decode_manifest
from rollout_fleet.weights.names import plain_names
from rollout_fleet.weights.tensor import RawTensor
from rollout_fleet.weights.tensor_file import MAX_HEADER_BYTES, read_tensors

_INDEX_NAME = "model.safetensors.index.json"
_SINGLE_NAME = "model.safetensors"
_NOT_THE_MODEL = (".", "optimizer", "scheduler", "rng_state", "scaler", "adapter_")
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tensors: dict[str, RawTensor]
    manifest: VersionManifest | None

    def verify(self, records: Mapping[str, TensorRecord]) -> None:
        """Holds what was read against the manifest, if there is one."""
        if self.manifest is None:
            return
        for name in sorted(records.keys() | self.manifest.tensors.keys()):
            if records.get(name) != self.manifest.tensors.get(name):
                raise BadWeights(f"{self.folder} is damaged: tensor {name} does not match the manifest.")


def open_checkpoint(folder: Path, within: Path | None = None) -> Checkpoint:
    """Reads headers only. With `within`, no file outside that folder is opened, even through a link."""
    if not _confined(folder, within).exists():
        raise IncompleteWeights(f"{folder} does not exist.")
    if not folder.is_dir():
        raise BadWeights(f"{folder} is a file. Name the folder that holds the checkpoint.")

    manifest = None
    if (folder / MANIFEST_NAME).exists():
        manifest = decode_manifest(_read_json(folder / MANIFEST_NAME, within), folder / MANIFEST_NAME)
    names = manifest.files if manifest else _find_files(folder, within)
    paths = [_existing_file(folder, name, within) for name in names]
    tensors = plain_names(item for path in paths for item in read_tensors(path).items())
    return Checkpoint(folder, tensors, manifest)


def _find_files(folder: Path, within: Path | None) -> Iterable[str]:
    # transformers also prefers the single file, when a folder has both.
    if (folder / _SINGLE_NAME).exists():
        return [_SINGLE_NAME]
    if (folder / _INDEX_NAME).exists():
        try:
            index = msgspec.json.decode(_read_json(folder / _INDEX_NAME, within), type=_Index)
        except (ValueError, RecursionError) as error:
            raise IncompleteWeights(f"{folder / _INDEX_NAME} cannot be read: {error}.") from error
        return sorted(set(index.weight_map.values()))

    present = sorted(path.name for path in folder.iterdir())
    usable = [name for name in present if not name.startswith(_NOT_THE_MODEL)]
    if shards := [name for name in usable if name.endswith(".safetensors")]:
        if any("-of-" in name for name in shards):
            raise IncompleteWeights(f"{folder} has numbered shards but no {_INDEX_NAME}.")
        return shards
    if "adapter_config.json" in present:
        raise BadWeights(f"{folder} holds a LoRA adapter. Merge the adapter into the model.")
    if pickles := [
        name for name in usable if name.endswith(_PICKLE_SUFFIXES) and name != "training_args.bin"
    ]:
        raise BadWeights(
            f"{folder / pickles[0]} is a pickle file, which is never loaded. Save the model as "
            "safetensors, as model.save_pretrained(folder) does."
        )
    raise IncompleteWeights(f"{folder} holds no .safetensors file.")


def _existing_file(folder: Path, name: str, within: Path | None) -> Path:
    if "/" in name or "\0" in name or name in ("", ".", "..") or len(name.encode()) > 255:
        raise BadWeights(f"{folder} lists the file {name[:255]!r}, which is not a name inside that folder.")
    path = _confined(folder / name, within)
    if not path.is_file():
        raise IncompleteWeights(f"{path} is missing.")
    return path


def _read_json(path: Path, within: Path | None) -> bytes:
    if not _confined(path, within).is_file() or path.stat().st_size > MAX_HEADER_BYTES:
        raise BadWeights(f"{path} must be a plain file of at most {MAX_HEADER_BYTES // 2**20} MiB.")
    text = path.read_bytes()
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.decode("utf-16", errors="replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)


def _confined(path: Path, within: Path | None) -> Path:
    if within and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(within)):
        raise BadWeights(f"{path} leads outside the weight store {within}.")
    return path
