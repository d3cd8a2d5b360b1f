"""The names that trainers rely on. A name that is added here is promised in every later release."""

import subprocess
import sys
import zipfile

import pytest

import rollout_fleet
from rollout_fleet import AsyncFleet, Fleet


@pytest.mark.parametrize("fleet_class", [Fleet, AsyncFleet])
def test_a_fleet_offers_only_the_calls_of_the_manual(fleet_class):
    connecting = {"connect", "ensure", "url", "close"}
    training = {"begin", "generate", "rollback", "pin"}
    control = {"pause", "resume", "sleep", "wake", "abort", "reset_prefix_cache", "scale", "status"}

    assert {name for name in dir(fleet_class) if not name.startswith("_")} == connecting | training | control


def test_the_package_finds_its_names_inside_a_zip_file(tmp_path):
    archive = tmp_path / "package.zip"
    with zipfile.ZipFile(archive, "w") as package:
        package.write(rollout_fleet.__file__, "rollout_fleet/__init__.py")
    script = "import rollout_fleet; print(*rollout_fleet.__all__)"

    printed = subprocess.check_output(
        [sys.executable, "-S", "-c", script], env={"PYTHONPATH": str(archive)}, cwd=tmp_path, text=True
    )

    assert "Fleet" in printed.split()
