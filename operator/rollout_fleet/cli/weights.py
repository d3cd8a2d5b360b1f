"""`rollout-fleet weights`: commands that need no cluster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated

import rich.filesize
import rich.progress
import typer
from rich.console import Console

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.api.weight_sync import uri_path
from rollout_fleet.weights import packing
from rollout_fleet.weights.places import version_folder

Store = Annotated[str, typer.Option(metavar="URI", help="The store's folder, or its file:// URI.")]
Version = Annotated[int, typer.Option(min=0, max=2**53)]
Epoch = Annotated[int, typer.Option(min=0, max=2**31 - 1)]

app = typer.Typer(help="Move checkpoints into and out of a weight store.", no_args_is_help=True)


@app.command()
def pack(
    folder: Annotated[Path, typer.Argument(help="A Hugging Face checkpoint.")],
    store: Store,
    version: Version,
    base: Annotated[int | None, typer.Option(min=0, help="Write a delta from this version.")] = None,
    epoch: Epoch = 0,
) -> None:
    """Write a checkpoint folder as a version."""
    root, name = _store_path(store), WeightVersion(epoch, version)
    with _progress_bars() as progress:
        manifest = packing.pack(
            folder, root, name, None if base is None else WeightVersion(epoch, base), progress
        )
    written = version_folder(root, name)
    size = rich.filesize.decimal(sum(path.stat().st_size for path in written.iterdir()))
    how = f"as a delta from {manifest.base.name}" if manifest.base else "in full"
    print(f"Packed {name} {how}, {size}, at file://{written}")


@app.command()
def unpack(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    store: Store,
    version: Version,
    epoch: Epoch = 0,
) -> None:
    """Rebuild a version as a Hugging Face folder."""
    with _progress_bars() as progress:
        manifest = packing.unpack(_store_path(store), WeightVersion(epoch, version), folder, progress)
    note = "" if "config.json" in manifest.side_files else " It was published with no config.json."
    print(f"Unpacked {manifest.name} into {folder}.{note}")


def _store_path(store: str) -> Path:
    if store.startswith("file:///"):
        return Path(uri_path(store))
    if "://" in store or not store:
        raise ValueError(f"A store is a folder, or file:// and an absolute path, but this is {store!r}.")
    return Path(store).absolute()


@contextmanager
def _progress_bars() -> Iterator[packing.Progress]:
    console = Console(stderr=True)
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = (
        label,
        rich.progress.BarColumn(),
        rich.progress.DownloadColumn(),
        rich.progress.TransferSpeedColumn(),
    )
    with rich.progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:

        def begin(step: str, total: int) -> Callable[[int], None]:
            return partial(bars.advance, bars.add_task(step, total=total))

        yield begin
