"""The first steps of `make cluster-demo`, and the example with a tool, as a team would run them.

The team has rights in one guarded namespace, its images are in a private registry, and no hub is in reach.
"""

import statistics
import sys

import pytest
import yaml

from tests.cluster.installed_chart import installed_images, operator_down
from tests.cluster.tiny_fleet import applied
from tests.support.kubectl import Kubectl, kubeconfig_of
from tests.support.processes import ROOT
from tests.support.servers import team_namespace

EXAMPLES = ROOT / "docs/examples"


@pytest.fixture
def team(kubectl, registry, tmp_path):
    """Returns the kubectl of a team that has installed the chart, and has the claim `weights`."""
    fleet_image, engine_image = map(registry.name_of, installed_images())
    repository, _, tag = fleet_image.rpartition(":")
    values = (
        *team_namespace.VALUES,
        f"image.repository={repository},image.pullPolicy=Always,image.pullSecrets={{registry}}",
        f"engineImages.cpu={engine_image},operator.replicas=1",
    )
    install = (
        "helm",
        "install",
        "team",
        ROOT / "charts/rollout-fleet",
        "--wait",
        f"--set-string=image.tag={tag}",
    )
    weights = (ROOT / "hack/cluster/inside/weights.yaml").read_text().replace("default", "team")
    volume, claim = yaml.safe_load_all(weights)
    volume["metadata"]["name"] = claim["spec"]["volumeName"] = "team-weights"

    with operator_down(), team_namespace.created(kubectl, tmp_path) as member:
        kubectl.apply(volume)
        member.apply(claim)
        registry.create_pull_secret(member, "registry")
        member.run(*install, *(f"--set={value}" for value in values))
        yield member
        member.run("helm", "uninstall", "team")
    kubectl("delete", "persistentvolume", "team-weights", "--wait=false")


@pytest.mark.timeout(1500)  # It takes several times as long if other work shares the cores.
def test_reward_rises_and_steps_land_in_place_while_the_stream_runs(team, tmp_path):
    trainer = Kubectl("team", {"KUBECONFIG": kubeconfig_of(team, "trainer", tmp_path / "trainer")})
    with applied(team, yaml.safe_load((EXAMPLES / "cpu-fleet.yaml").read_text())):
        flags = ("--fleet=policy", "--model=/weights/models/SmolLM2-135M-Instruct", "--steps=5")
        # Two engines and another tier share the cores, so the trainer would wait for a second thread.
        variables = ("HF_HUB_OFFLINE=1", "OMP_NUM_THREADS=1")
        training = trainer.run("env", *variables, sys.executable, EXAMPLES / "grpo.py", *flags)
        episodes = trainer.run(sys.executable, EXAMPLES / "calculator.py").stdout.splitlines()
        user = team("exec", "policy-0", "--container=engine", "--", "id", "--user").stdout
    steps = [line.split() for line in training.stdout.splitlines() if line.split()[0].isdigit()]
    rewards = [float(step[1]) for step in steps]
    staleness = {int(step[2]) for step in steps}
    apply_methods = {step[8] for step in steps}

    assert int(user) == team_namespace.USER_ID
    assert (len(steps), staleness) == (5, {0, 1})
    assert "InPlace" in apply_methods
    assert max(rewards[2:]) > statistics.mean(rewards[:2]) + 0.15
    assert len(episodes) == 8
    assert any("= 777." in episode or "= 912." in episode for episode in episodes)
