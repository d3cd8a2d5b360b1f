"""The package, installed outside the checkout, publishes to a fleet."""

import sys
import sysconfig
from pathlib import Path

import pytest

from rollout_fleet import WeightVersion
from tests.cluster.tiny_fleet import assert_serves
from tests.support.models.tiny_llama import save_model
from tests.support.processes import ROOT

TRAINER = """
import sys, rollout_fleet, safetensors.torch
run = rollout_fleet.Fleet.connect("tiny").begin(safetensors.torch.load_file(sys.argv[1]), version=9)
print(run.epoch, rollout_fleet.__file__)
"""


def wheel(kubectl, folder):
    kubectl.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(kubectl, folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize(("source", "seed"), [(wheel, 7), (git_url, 8)])
def test_it_installs_and_publishes(fleet, kubectl, tmp_path, monkeypatch, source, seed):
    monkeypatch.chdir(tmp_path)
    python = tmp_path / "venv/bin/python"
    kubectl.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    # The cluster has no route out, so dependencies are borrowed. A plain path entry does not bring the
    # checkout's editable install with it.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    offline = ("--no-index", "--no-build-isolation", "--ignore-installed", "--no-deps")
    kubectl.run(python, "-m", "pip", "install", *offline, source(kubectl, tmp_path))

    weights = save_model(tmp_path / "model", seed) / "model.safetensors"
    epoch, module = kubectl.run(python, "-c", TRAINER, weights).stdout.split(maxsplit=1)

    assert Path(module.strip()).is_relative_to(site)
    assert_serves(fleet, WeightVersion(int(epoch), 9), seed)
    assert f"serving {epoch}:9" in kubectl.run(python.with_name("rollout-fleet"), "status", "tiny").stdout


def test_its_declared_dependencies_are_enough_for_the_client_and_the_command(kubectl):
    """The operator's image has those and no others."""
    in_image = ("kubectl", "--namespace=rollout-fleet", "exec", "deployment/rollout-fleet-operator", "--")

    assert "status" in kubectl.run(*in_image, "rollout-fleet", "--help").stdout
    kubectl.run(*in_image, "python", "-c", "from rollout_fleet import *")
