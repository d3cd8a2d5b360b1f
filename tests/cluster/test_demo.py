"""The first steps of `make demo`, and the example with a tool."""

import statistics
import sys

from tests.support.processes import ROOT

EXAMPLES = ROOT / "docs/examples"


def test_reward_rises_and_steps_land_in_place_while_the_stream_runs(kubectl):
    kubectl("apply", "-f", EXAMPLES / "cpu-fleet.yaml")
    try:
        printed = kubectl.run(
            "env", "HF_HUB_OFFLINE=1", sys.executable, EXAMPLES / "grpo.py", "--steps=5"
        ).stdout
        episodes = kubectl.run(sys.executable, EXAMPLES / "calculator.py").stdout.splitlines()
    finally:
        kubectl("delete", "-f", EXAMPLES / "cpu-fleet.yaml", "--cascade=foreground")
    steps = [line.split() for line in printed.splitlines() if line.split()[0].isdigit()]
    rewards, staleness, methods = ([step[column] for step in steps] for column in (1, 2, 8))

    assert (len(steps), set(staleness)) == (5, {"0", "1"})
    assert "InPlace" in methods
    assert max(map(float, rewards[2:])) > statistics.mean(map(float, rewards[:2])) + 0.15
    assert (len(episodes), any("= 777." in each or "= 912." in each for each in episodes)) == (8, True)
