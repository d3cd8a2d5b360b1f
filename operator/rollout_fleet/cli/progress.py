"""Progress bars, on standard error and only if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from rollout_fleet.weights.packing import Progress


@contextmanager
def progress_bars() -> Iterator[Progress]:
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
