"""The commands under `rollout-fleet weights`, which work on a store and need no cluster."""

from pathlib import Path
from typing import Annotated

import rich.filesize
import typer

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.cli.output import progress_bars
from rollout_fleet.weights import packing
from rollout_fleet.weights.folder import Folder
from rollout_fleet.weights.store.disk import DiskFolder
from rollout_fleet.weights.store.paths import open_store, version_folder

_Store = Annotated[
    str, typer.Option(metavar="URI", help="A folder, or a file://, s3://, gs:// or az:// URI.")
]
_Version = Annotated[int, typer.Option(min=0, max=2**53)]
_Epoch = Annotated[int, typer.Option(min=0, max=2**31 - 1)]

app = typer.Typer(help="Move checkpoints into and out of a weight store.", no_args_is_help=True)


@app.command()
def pack(
    folder: Annotated[Path, typer.Argument(help="A Hugging Face checkpoint.")],
    store: _Store,
    version: _Version,
    base: Annotated[int | None, typer.Option(min=0, help="Write a delta from this version.")] = None,
    epoch: _Epoch = 0,
) -> None:
    """Write a checkpoint folder as a version."""
    root, name = _open(store, make=True), WeightVersion(epoch, version)
    base_name = None if base is None else WeightVersion(epoch, base)
    with progress_bars() as progress:
        manifest = packing.pack(folder, root, name, base_name, progress)
    written = version_folder(root, name)
    size = rich.filesize.decimal(sum(written.find(file) or 0 for file in written.names()))
    how = f"as a delta from {manifest.base.name}" if manifest.base else "in full"
    print(f"Packed {name} {how}, {size}, at {written.uri}")


@app.command()
def unpack(
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.")],
    store: _Store,
    version: _Version,
    epoch: _Epoch = 0,
) -> None:
    """Rebuild a version as a Hugging Face folder."""
    with progress_bars() as progress:
        manifest = packing.unpack(_open(store), WeightVersion(epoch, version), folder, progress)
    has_config = not manifest.side_files.keys().isdisjoint(("config.json", "adapter_config.json"))
    note = "" if has_config else " It was published with no config.json."
    print(f"Unpacked {manifest.name} into {folder}.{note}")


def _open(store: str, *, make: bool = False) -> Folder:
    if not store:
        raise ValueError("--store is empty. Give a folder or a bucket's URI.")
    folder = open_store(store if "://" in store else f"file://{Path(store).expanduser().resolve()}")
    if make and isinstance(folder, DiskFolder):
        folder.path.mkdir(parents=True, exist_ok=True)
    return folder
