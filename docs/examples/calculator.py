"""Multi-turn episodes with a tool: the policy writes <<12 * 7>>, a calculator answers, and it goes on.

It prints a few episodes: python calculator.py [--fleet NAME] [--model FOLDER]
"""

import argparse
import itertools
import operator
import re

from rollout_fleet import Episode, Fleet, Trajectory

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
CALL = re.compile(r"<<\s*(-?\d{1,30})\s*([-+*])\s*(-?\d{1,30})\s*>>")
SHOWN = """Use the calculator by writing <<a * b>>.
Q: What is 13 times 4?
A: <<13 * 4>> = 52. The answer is 52.
Q: What is 250 minus 61?
A: <<250 - 61>> = 189. The answer is 189.
"""
MAX_CALLS = 3


def questions() -> list[dict]:
    pairs = [(37, 21), (48, 19), (123, 7), (86, 54)]
    return [{"prompt": f"{SHOWN}Q: What is {a} times {b}?\nA:", "answer": a * b} for a, b in pairs]


def calculate(text: str) -> str:
    """The policy's text is matched, and never evaluated."""
    call = CALL.search(text)
    return f" = {OPERATORS[call[2]](int(call[1]), int(call[3]))}." if call else " is not a sum."


async def use_calculator(episode: Episode) -> None:
    for _ in range(MAX_CALLS):
        turn = await episode.generate(stop=[">>", "\n"], extra_body={"include_stop_str_in_output": True})
        if not turn.text.endswith(">>"):
            return
        await episode.append(calculate(turn.text))


def score(trajectory: Trajectory) -> float:
    return float(f"The answer is {trajectory.metadata['answer']}." in trajectory.text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleet", default="policy")
    parser.add_argument(
        "--model", default="/weights/models/SmolLM2-135M-Instruct", help="the policy's folder"
    )
    flags = parser.parse_args()

    with Fleet.connect(flags.fleet) as fleet:
        run = fleet.begin(flags.model)
        for group in run.rollouts(
            questions(), group_size=2, episode=use_calculator, reward=score, max_tokens=24, temperature=0.5
        ):
            for trajectory in group:
                lengths = [len(list(part)) for _, part in itertools.groupby(trajectory.loss_mask)]
                print(f"reward {trajectory.reward:g}  turn lengths {lengths}  {trajectory.text!r}")


if __name__ == "__main__":
    main()
