"""Promises about the project as a whole."""

import re
import subprocess
import sys
import tomllib

import pytest
import yaml

import rollout_fleet
from rollout_fleet.api.crd import generated_files
from tests.support.processes import ROOT


@pytest.mark.parametrize(("path", "text"), generated_files().items(), ids=generated_files())
def test_generated_files_have_not_drifted(path, text):
    assert (ROOT / path).read_text() == text, "Run `make generate`."


def test_the_chart_and_the_package_have_one_version():
    chart = yaml.safe_load((ROOT / "charts/rollout-fleet/Chart.yaml").read_text())

    assert chart["appVersion"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_every_public_name_can_be_imported():
    assert [getattr(rollout_fleet, name).__name__ for name in rollout_fleet.__all__] == rollout_fleet.__all__


@pytest.mark.parametrize(
    ("module", "absent"),
    [("plugin.server.identity", {"pydantic", "aiohttp", "kubernetes"}), ("cli.main", {"torch", "kopf"})],
)
def test_a_part_loads_only_what_it_needs(module, absent):
    script = f"import sys, rollout_fleet.{module}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()

    assert absent.isdisjoint(loaded)


def test_every_test_on_the_page_of_failure_modes_exists():
    rows = [line for line in (ROOT / "docs/failures.md").read_text().splitlines() if line.startswith("| ")]
    cells = [row.split("|")[-2] for row in rows if row.count(" | ") == 2 and not row.endswith("| Tests |")]
    named = [re.findall(r"`(\w+)`", cell) for cell in cells]
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("*.py"))

    assert named and all(named)
    assert {name for names in named for name in names} - set(re.findall(r"def test_(\w+)", sources)) == set()
