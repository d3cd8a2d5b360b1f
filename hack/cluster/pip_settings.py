"""Carries this host's pip settings into an image build, so that pip finds there what it finds here.

Usage: pip_settings.py FOLDER. Writes FOLDER/pip.conf, and FOLDER/paths with the local files and folders
that the settings name, one a line, for the build to mount.
"""

import ast
import os
import ssl
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse

INDEXES = ("index-url", "extra-index-url")
PATH_LISTS = ("find-links", "constraint")
PATHS = ("cert", "client-cert")
PLAIN = ("no-index", "trusted-host", "proxy", "timeout", "default-timeout", "retries")


def read_settings() -> dict[str, str]:
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    found = dict(line.split("=", 1) for line in listing.splitlines())
    settings = {
        name: ast.literal_eval(found[f"{section}.{name}"])
        for section in ("global", "install", ":env:")  # in rising order of precedence
        for name in INDEXES + PATH_LISTS + PATHS + PLAIN
        if f"{section}.{name}" in found
    }
    if bundle := os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile:
        settings.setdefault("cert", bundle)
    return settings


def local_paths(settings: dict[str, str]) -> Iterator[Path]:
    for name in INDEXES + PATH_LISTS:
        for location in settings.get(name, "").split():
            url = urlparse(location)
            if url.scheme in ("", "file"):
                path = Path(unquote(url.path))
                # The pages of an index on disk usually link to files in a folder beside it.
                yield path.parent if name in INDEXES and len(path.parts) > 2 else path
    yield from (Path(settings[name]) for name in PATHS if name in settings)


def main(folder: Path) -> None:
    settings = read_settings()
    lines = [f"{name} = {' '.join(value.splitlines())}\n" for name, value in settings.items()]
    (folder / "pip.conf").write_text("[global]\ndisable-pip-version-check = true\n" + "".join(lines))
    paths = sorted({path for path in local_paths(settings) if path.is_absolute() and path.exists()})
    (folder / "paths").write_text("".join(f"{path}\n" for path in paths))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
