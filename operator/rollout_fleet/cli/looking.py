"""The commands that change nothing."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, TypeVar

import typer
from rich.live import Live

from rollout_fleet.cli.flags import Context, Name, Namespace, Output, Url, parse_duration
from rollout_fleet.cli.output import Format, open_console, print_data
from rollout_fleet.cli.snapshot import Snapshot, Watcher, read_snapshot
from rollout_fleet.cli.status_view import render_status
from rollout_fleet.cli.watch_view import render_watch
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.connection.kubernetes_api import KubernetesFleetApi
from rollout_fleet.client.fleet import AsyncFleet
from rollout_fleet.kube.kinds import ROLLOUT_REPLICA

T = TypeVar("T")


def on_resources(
    action: Callable[[FleetApi], Awaitable[T]], name: str, namespace: str | None, context: str | None
) -> T:
    """Runs an action that needs only Kubernetes, and not the gateway."""

    async def act() -> T:
        api = await KubernetesFleetApi.open(name, namespace, context)
        try:
            return await action(api)
        finally:
            await api.close()

    return asyncio.run(act())


def status(
    name: Name, namespace: Namespace = None, context: Context = None, output: Output = Format.TEXT
) -> None:
    """Show a fleet's health and its latest syncs, and say why either is stuck."""
    snapshot = on_resources(read_snapshot, name, namespace, context)
    if output is Format.TEXT:
        open_console().print(render_status(snapshot))
    else:
        added = {"syncs": [sync.to_manifest() for sync in snapshot.syncs], "diagnosis": snapshot.diagnosis}
        print_data(ROLLOUT_REPLICA.type_meta() | snapshot.fleet.to_manifest() | added, output, indent=2)


def watch(
    name: Name,
    interval: Annotated[
        float, typer.Option(parser=parse_duration, metavar="TIME", help="Between two looks, such as 5s.")
    ] = 2,
    count: Annotated[int | None, typer.Option(min=1, help="End after so many looks.")] = None,
    namespace: Namespace = None,
    context: Context = None,
    url: Url = None,
    output: Output = Format.TEXT,
) -> None:
    """Follow each replica's version, state, load and tokens/s, and the latest syncs, until Ctrl-C."""

    async def follow() -> None:
        async with await AsyncFleet.connect(name, namespace=namespace, context=context, url=url) as fleet:
            watcher = Watcher(fleet._api, fleet._gateway)
            with _display(output) as show:
                for turn in range(count) if count else itertools.count():
                    await asyncio.sleep(interval if turn else 0)
                    show(await watcher.look())

    asyncio.run(follow())


@contextmanager
def _display(output: Format) -> Iterator[Callable[[Snapshot], None]]:
    """A terminal is redrawn in place. Anything else gets one look after another."""
    console = open_console()
    if output is not Format.TEXT:
        yield lambda snapshot: print_data(snapshot.to_manifest(), output)
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda snapshot: live.update(render_watch(snapshot, console.height), refresh=True)
    else:
        yield lambda snapshot: console.print(render_watch(snapshot), "")
