"""The first steps of `make demo`."""

import sys

from tests.support.processes import ROOT

EXAMPLES = ROOT / "docs/examples"


def test_reward_rises_and_each_step_samples_from_the_last(kubectl):
    kubectl("apply", "-f", EXAMPLES / "cpu-fleet.yaml")
    try:
        printed = kubectl.run(
            "env", "HF_HUB_OFFLINE=1", sys.executable, EXAMPLES / "grpo.py", "--steps=4"
        ).stdout
    finally:
        kubectl("delete", "-f", EXAMPLES / "cpu-fleet.yaml", "--cascade=foreground")
    steps = [line.split() for line in printed.splitlines() if line.split()[0].isdigit()]
    rewards, sampled_by, published = ([step[column] for step in steps] for column in (1, 2, 3))

    assert len(steps) == 4
    assert sampled_by[1:] == published[:-1]
    assert max(map(float, rewards[2:])) > float(rewards[0]) + 0.15
