"""Reads the manifests that `ensure` is given, as kubectl would read them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml
from yaml.composer import Composer
from yaml.cyaml import CSafeLoader

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube.kinds import ROLLOUT_REPLICA

ManifestSource = Mapping[str, Any] | str | os.PathLike[str]
"""A manifest, or the path of a YAML or JSON file that holds one or more."""

_MAX_BYTES = 2**20
_MAX_VALUES = 2**20
"""With aliases, a small file could stand for more values than fit in memory."""


def load_manifests(source: ManifestSource, name: str | None = None) -> tuple[Manifest, list[Manifest]]:
    """Returns the fleet, which `name` picks out of several, and all other objects in their order."""
    if isinstance(source, Mapping):
        where, documents = "The manifest", [{"kind": ROLLOUT_REPLICA.name, **source}]
    else:
        where, documents = str(source), _read(Path(source))
    objects = [_checked(each, where) for each in _unpack_lists(documents)]
    fleets = {each["metadata"]["name"]: each for each in objects if each["kind"] == ROLLOUT_REPLICA.name}
    if not fleets:
        found = ", ".join(f"a {each['kind']}" for each in objects) or "nothing"
        raise ValueError(f"{where} must hold a RolloutReplica, but it holds {found:.200}.")
    if name is None and len(fleets) == 1:
        (name,) = fleets
    if name not in fleets:
        raise ValueError(f"{where} holds the fleets {', '.join(fleets)}. Give one of them as name=.")
    return fleets[name], [each for each in objects if each is not fleets[name]]


def _unpack_lists(documents: Iterable[object]) -> Iterator[object]:
    """Yields the documents that are not empty, with the items of each List in its place."""
    for document in documents:
        if isinstance(document, Mapping) and isinstance(document.get("items"), list):
            yield from _unpack_lists(document["items"])
        elif document is not None:
            yield document


def _checked(document: object, where: str) -> Manifest:
    """Returns the document, or raises unless it has the fields that it takes to create it."""
    if not (isinstance(document, Mapping) and isinstance(document.get("kind"), str)):
        raise ValueError(f"{where} holds a document that is no Kubernetes object, since it has no kind.")
    kind = document["kind"]
    required = "spec.model" if kind == ROLLOUT_REPLICA.name else "apiVersion"
    for path in ("metadata.name", required):
        value: object = document
        for field in path.split("."):
            value = value.get(field) if isinstance(value, Mapping) else None
        if not isinstance(value, str):
            raise ValueError(f"{where} holds a {kind:.80} that needs {path}, as a string.")
    return dict(document)


def _read(path: Path) -> list[Any]:
    if path.stat().st_size > _MAX_BYTES:
        raise ValueError(f"{path} is larger than 1 MiB, which no manifest is.")
    try:
        documents = _parse(path.read_bytes())
    # PyYAML has no error of its own for a value that does not suit its tag, as in `!!bool x`.
    except (yaml.YAMLError, RecursionError, LookupError, ValueError) as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from error
    if _has_too_many_values(documents):
        raise ValueError(f"The aliases in {path} stand for more than {_MAX_VALUES:,} values.")
    return documents


def _parse(text: bytes) -> list[Any]:
    """Returns the documents of a file. Both parsers detect its encoding themselves.

    JSON is tried first, as in kubectl. libyaml refuses the surrogate pairs with which `json.dump` writes
    an emoji, and PyYAML's own parser refuses JSON that is indented with tabs.
    """
    try:
        return [json.loads(text, parse_float=lambda digits: _whole_if_possible(float(digits)))]
    except ValueError:
        return list(yaml.load_all(text, _Loader))


def _whole_if_possible(number: float) -> float:
    """Returns 4e3 as 4000, as kubectl sends it, so that it suits a field that takes an integer."""
    return int(number) if number.is_integer() else number


def _has_too_many_values(documents: list[Any]) -> bool:
    values = list(documents)
    for value in values:  # the list grows as it is read
        if isinstance(value, dict):
            values.extend(value.values())
        elif isinstance(value, list):
            values.extend(value)
        if len(values) > _MAX_VALUES:
            return True
    return False


class _Loader(Composer, CSafeLoader):
    """Parses with libyaml, of which kubectl's parser is a port, and gives plain words kubectl's types.

    Nodes are put together in Python, where deep nesting raises an error. In C it would end the process.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: bytes) -> None:
        CSafeLoader.__init__(self, text)
        Composer.__init__(self)

    def construct_bool(self, node: yaml.ScalarNode) -> bool:
        return {"y": True, "n": False, **self.bool_values}[node.value.lower()]

    def construct_number(self, node: yaml.ScalarNode) -> float:
        return _whole_if_possible(self.construct_yaml_float(node))


_PLAIN_WORDS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"[yYnN]|yes|Yes|YES|no|No|NO|true|True|TRUE|false|False|FALSE|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+|0[0-7_]*|[1-9][0-9_]*)",
    "float": r"[-+]?(\.[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
"""The unquoted words that are not text. Unlike PyYAML, kubectl knows no dates, nor numbers like 1:30."""

for _type, _pattern in _PLAIN_WORDS.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_type}", re.compile(rf"(?:{_pattern})\Z"), None)
_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_bool)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
