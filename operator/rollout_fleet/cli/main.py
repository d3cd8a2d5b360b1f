"""The commands that change a fleet, and the program that holds them all."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from rollout_fleet.api.rollout_replica import WEIGHTS
from rollout_fleet.cli import keys, looking, weights
from rollout_fleet.cli.flags import (
    Context,
    Epoch,
    Name,
    Namespace,
    Output,
    Policy,
    Timeout,
    Url,
    global_flags,
)
from rollout_fleet.cli.launch import launch
from rollout_fleet.cli.output import Format, print_data
from rollout_fleet.cli.progress import progress_bars
from rollout_fleet.client.connection.states import CONTROL_SECONDS
from rollout_fleet.client.fleet import AsyncFleet
from rollout_fleet.client.publish.options import PublishOptions
from rollout_fleet.weights.packing import read_folder

T = TypeVar("T")

app = typer.Typer(
    help="Look at and control a Rollout Fleet.", no_args_is_help=True, pretty_exceptions_enable=False
)
app.callback()(global_flags)
app.command()(looking.status)
app.command()(looking.watch)
app.command()(keys.api_key)
app.command()(keys.run_key)
app.add_typer(weights.app, name="weights")


def _on_fleet(
    action: Callable[[AsyncFleet], Awaitable[T]],
    name: str,
    namespace: str | None,
    context: str | None,
    url: str | None = None,
) -> T:
    async def act() -> T:
        async with await AsyncFleet.connect(name, namespace=namespace, context=context, url=url) as fleet:
            return await action(fleet)

    return asyncio.run(act())


def _done(output: Format, name: str, result: str, **details: int) -> None:
    if output is Format.TEXT:
        print(f"{name} {result}")
    else:
        print_data({"fleet": name, "result": result, **details}, output)


@app.command()
def publish(
    name: Name,
    folder: Annotated[Path, typer.Argument(help="A Hugging Face checkpoint, or a PEFT adapter.")],
    version: Annotated[int, typer.Option(min=0, help="The number that it is to be served as.")] = 0,
    namespace: Namespace = None,
    context: Context = None,
    url: Url = None,
    output: Output = Format.TEXT,
) -> None:
    """Serve a checkpoint folder, in a new epoch. This shuts out the running trainer."""
    with progress_bars() as progress, read_folder(folder, f"Publishing {folder.name}", progress) as contents:
        order = PublishOptions(version, keep=False, probe=None, sync={})
        run = _on_fleet(lambda fleet: fleet._begin(contents, order), name, namespace, context, url)
    _done(output, name, f"serves {run.epoch}:{version}", epoch=run.epoch, version=version)


@app.command()
def pause(
    name: Name,
    policy: Policy = None,
    timeout: Timeout = CONTROL_SECONDS,
    namespace: Namespace = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Stop serving until `resume`."""
    _on_fleet(lambda fleet: fleet.pause(policy, timeout=timeout), name, namespace, context)
    _done(output, name, "paused")


@app.command()
def resume(
    name: Name,
    timeout: Timeout = CONTROL_SECONDS,
    namespace: Namespace = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Serve again after `pause`."""
    _on_fleet(lambda fleet: fleet.resume(timeout=timeout), name, namespace, context)
    _done(output, name, "resumed")


@app.command()
def sleep(
    name: Name,
    level: Annotated[
        int | None, typer.Option(min=1, max=2, help="1 moves the weights to host memory, and 2 drops them.")
    ] = None,
    policy: Policy = None,
    timeout: Timeout = CONTROL_SECONDS,
    namespace: Namespace = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Free the engines' GPU memory until `wake`."""
    _on_fleet(lambda fleet: fleet.sleep(level, policy=policy, timeout=timeout), name, namespace, context)
    _done(output, name, "is asleep")


@app.command()
def wake(
    name: Name,
    weights_only: Annotated[bool, typer.Option("--weights-only", help="Leave the KV cache freed.")] = False,
    timeout: Timeout = CONTROL_SECONDS,
    namespace: Namespace = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Serve the target again after `sleep`."""
    tags = [WEIGHTS] if weights_only else None
    _on_fleet(lambda fleet: fleet.wake(tags, timeout=timeout), name, namespace, context)
    _done(output, name, "has its weights back" if weights_only else "is awake")


@app.command()
def abort(
    name: Name,
    namespace: Namespace = None,
    context: Context = None,
    url: Url = None,
    output: Output = Format.TEXT,
) -> None:
    """End every running request with its partial tokens."""
    _on_fleet(AsyncFleet.abort, name, namespace, context, url)
    _done(output, name, "aborted its requests")


@app.command()
def reset_cache(
    name: Name,
    namespace: Namespace = None,
    context: Context = None,
    url: Url = None,
    output: Output = Format.TEXT,
) -> None:
    """Make every replica forget its cached prefixes."""
    _on_fleet(AsyncFleet.reset_prefix_cache, name, namespace, context, url)
    _done(output, name, "reset its cache")


@app.command()
def rollback(
    name: Name,
    version: Annotated[int, typer.Option(min=0, help="The version to serve again.")],
    epoch: Epoch = None,
    namespace: Namespace = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Serve an earlier version again, in a new epoch. This shuts out the running trainer."""
    served = _on_fleet(lambda fleet: fleet.rollback(version, epoch=epoch), name, namespace, context)
    _done(output, name, f"serves {served}", epoch=served.epoch, version=served.version)


@app.command()
def pin(
    name: Name,
    version: Annotated[int, typer.Option(min=0, help="A version in the fleet's store.")],
    epoch: Epoch = None,
    namespace: Namespace = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Serve a version that another fleet's trainer has kept in the same store."""
    served = _on_fleet(lambda fleet: fleet.pin(version, epoch=epoch), name, namespace, context)
    _done(output, name, f"serves {served}", epoch=served.epoch, version=served.version)


def main() -> None:
    launch(app)
