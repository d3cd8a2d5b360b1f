"""The arguments that the commands share. They follow kubectl's."""

import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from rollout_fleet.api.rollout_replica import PausePolicy
from rollout_fleet.cli.output import Format

_KIND = re.compile(r"\A(rr|rolloutreplicas?(\.rolloutfleet\.dev)?)/", re.IGNORECASE)
_NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
_DURATION = re.compile(r"(?:(\d{1,6})h)?(?:(\d{1,6})m)?(?:(\d{1,9}(?:\.\d+)?)(s|ms)?)?", re.ASCII)


def _check_name(name: str | None) -> str | None:
    if name is not None and not _NAME.fullmatch(name):
        raise typer.BadParameter(f"{name!r} is no Kubernetes name. Use lower-case letters, digits and '-'.")
    return name


def _fleet_name(name: str) -> str | None:
    return _check_name(_KIND.sub("", name))


def _namespace(name: str | None) -> str | None:
    """As in kubectl, an empty one is the context's."""
    return _check_name(name or None)


def parse_duration(text: str | float) -> float:
    if parts := _DURATION.fullmatch(str(text)):
        hours, minutes, rest = (float(part or 0) for part in parts.groups()[:3])
        if seconds := hours * 3600 + minutes * 60 + rest / (1000 if parts[4] == "ms" else 1):
            return seconds
    raise typer.BadParameter(f"{text!r} is no time above zero. Write it as 500ms, 30s, 5m or 1h30m.")


Name = Annotated[str, typer.Argument(callback=_fleet_name, help="The fleet, as NAME or rr/NAME.")]
Namespace = Annotated[
    str | None, typer.Option("--namespace", "-n", callback=_namespace, help="The default is the context's.")
]
Context = Annotated[str | None, typer.Option(help="The kubeconfig context.")]
Output = Annotated[Format, typer.Option("--output", "-o", help="The format.")]
Policy = Annotated[PausePolicy | None, typer.Option(case_sensitive=False, help="For running requests.")]
Epoch = Annotated[int | None, typer.Option(min=0, help="The default is the latest that had it.")]
Url = Annotated[str | None, typer.Option(help="The gateway's address, if not its Service.")]
Timeout = Annotated[
    float,
    typer.Option(
        parser=parse_duration, metavar="TIME", help="How long to wait, such as 30s. The order stands."
    ),
]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rollout-fleet {version('rollout-fleet')}")
        raise typer.Exit


def global_flags(
    kubeconfig: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="In place of $KUBECONFIG.")
    ] = None,
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the release.")
    ] = False,
) -> None:
    if kubeconfig:
        os.environ["KUBECONFIG"] = str(kubeconfig)  # where credential plugins look for it too
