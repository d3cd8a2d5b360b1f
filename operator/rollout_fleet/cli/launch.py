"""Runs the program: flags may stand anywhere, as in kubectl, and whatever goes wrong takes one line."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import typer

from rollout_fleet.cli.output import one_line
from rollout_fleet.client.errors import FleetError

_VERB_FLAGS = ("--namespace", "--context", "--output", "-n", "-o")
_PROGRAM_FLAG = "--kubeconfig"
_INTERRUPTED = 130


def arrange(words: Sequence[str]) -> list[str]:
    """Moves the program's flag before the verb, and the verb's flags after it."""
    front: list[str] = []
    deferred: list[str] = []
    rest: list[str] = []
    remaining = iter(words)
    for word in remaining:
        flag = word.partition("=")[0] if word.startswith("--") else word[:2]
        if word == "--":
            rest += [word, *remaining]
        elif flag == _PROGRAM_FLAG or flag in _VERB_FLAGS:
            value = next(remaining, None) if flag == word else word.removeprefix(flag).removeprefix("=")
            if value is None:
                _fail(f"{flag} needs a value.", 2)
            (front if flag == _PROGRAM_FLAG else deferred).extend((flag, value))
        else:
            rest.append(word)
    if not rest or rest[0].startswith("-"):
        return [*front, *rest]
    verb = 2 if rest[0] == "weights" else 1
    return [*front, *rest[:verb], *deferred, *rest[verb:]]


def launch(app: typer.Typer) -> NoReturn:
    is_plugin = Path(sys.argv[0]).name.startswith("kubectl-")
    program = "kubectl rollout-fleet" if is_plugin else "rollout-fleet"
    try:
        sys.exit(app(arrange(sys.argv[1:]), prog_name=program, standalone_mode=False))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(_INTERRUPTED)
    except (FleetError, OSError, ValueError) as error:
        _fail(one_line(error) or type(error).__name__)
    except Exception as error:
        # The class of a usage error is click's or typer's own, depending on typer's release.
        if not hasattr(error, "format_message"):
            _fail(f"{type(error).__name__}: {one_line(error)}")
        if message := one_line(error.format_message()):
            context = getattr(error, "ctx", None)
            _fail(f"{message} See `{context.command_path if context else program} --help`.", 2)
        sys.exit(2)  # it had no arguments, and has shown its help


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(status)
