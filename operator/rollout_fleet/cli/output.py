"""What the commands print: the formats of `-o`, text that is safe for a terminal, and progress bars."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum

import rich.progress
import yaml
from rich.console import Console

from rollout_fleet.runtime.redaction import hide_secrets
from rollout_fleet.weights.packing import Progress

_PIPE_WIDTH = 10_000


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
    """Returns a console that never cuts or wraps the lines that go to a pipe, so that grep finds them."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def one_line(text: object) -> str:
    """Returns the text on one line, without secrets, and with its control characters spelled out.

    Messages quote files and URIs that anyone may have named, and `--url` may carry the token.
    """
    # A user's own variables are not searched for, or TOKENIZER=NAME would hide the model of that name.
    words = " ".join(hide_secrets(str(text), environment={}).split())
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Yields a function that starts a bar. Bars go to standard error, and only if that is a terminal."""
    console = Console(stderr=True)
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
    )
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def begin(step: str, total: int) -> Callable[[int], None]:
            task = bars.add_task(step, total=total)

            def advance(nbytes: int) -> None:
                if bars.tasks[task].finished:  # `publish` reads a folder twice: to check it, and to write it
                    bars.reset(task)
                bars.advance(task, nbytes)

            return advance

        yield begin
