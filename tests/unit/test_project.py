"""Promises about the project as a whole."""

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
