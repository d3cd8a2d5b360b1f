"""Reads the RolloutReplica that `ensure` is given."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube.kinds import ROLLOUT_REPLICA

ManifestSource = Mapping[str, Any] | str | os.PathLike[str]
"""A manifest, or the path of a YAML or JSON file that holds one."""

_MAX_BYTES = 2**20


def load_manifest(source: ManifestSource) -> Manifest:
    manifest = dict(source) if isinstance(source, Mapping) else _read(Path(source))
    if manifest.get("kind", ROLLOUT_REPLICA.name) != ROLLOUT_REPLICA.name:
        raise ValueError(f"The manifest is a {manifest['kind']}, not a RolloutReplica.")
    for part, field in (("metadata", "name"), ("spec", "model")):
        if not (isinstance(manifest.get(part), Mapping) and isinstance(manifest[part].get(field), str)):
            raise ValueError(f"The manifest needs {part}.{field}, as a string.")
    return manifest


def _read(path: Path) -> Manifest:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, which no manifest is.")
    try:
        documents = _parse(path.read_bytes())
    # PyYAML has no error of its own for a value that does not suit its tag, as in `!!bool x`.
    except (yaml.YAMLError, RecursionError, LookupError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    fleets = [
        item for item in documents if isinstance(item, dict) and item.get("kind") == ROLLOUT_REPLICA.name
    ]
    if len(fleets) != 1:
        raise ValueError(
            f"{path} must hold one document with `kind: RolloutReplica`, but it holds {len(fleets)}."
        )
    return fleets[0]


def _parse(text: bytes) -> list[object]:
    """From bytes, both parsers tell UTF-16 from UTF-8. JSON goes first, since YAML refuses its tabs."""
    try:
        return [json.loads(text)]
    except ValueError:
        return list(yaml.load_all(text, _Loader))


class _Loader(yaml.SafeLoader):
    """Leaves dates as the strings that kubectl would send."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
