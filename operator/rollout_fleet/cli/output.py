"""The formats of `-o`, and text that is safe for a terminal."""

import json
import re
from enum import StrEnum

import yaml
from rich.console import Console

_UNWRAPPED = 10_000
_PASSWORD = re.compile(r"(?<=://)[^/\s@]+@")


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


def print_data(data: object, output: Format, *, indent: int | None = None) -> None:
    if output is Format.JSON:
        print(json.dumps(data, indent=indent), flush=True)
    else:
        print(yaml.safe_dump(data, explicit_start=True, sort_keys=False), end="", flush=True)


def open_console() -> Console:
    """Lines that go to a pipe are never cut or wrapped, so that grep finds them."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED
    return console


def one_line(text: object) -> str:
    """Messages quote files and URIs that anyone may have named, so control characters are spelled out."""
    words = " ".join(_PASSWORD.sub("", str(text)).split())  # --url may carry the token
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)
