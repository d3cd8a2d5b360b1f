"""GRPO against a fleet: teaches a chatty model to answer a sum with the number alone.

Run it with access to the fleet: python grpo.py [--fleet NAME] [--model NAME_OR_FOLDER]
"""

import argparse
import random
import time

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from rollout_fleet import Fleet, Group

PROMPTS, GROUP_SIZE, MAX_TOKENS = 4, 8, 12


def ask(a: int, b: int) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]


def score(text: str, answer: int) -> float:
    """Half for ending on the right number, and half for saying little else."""
    is_right = text.strip(" .").split(" ")[-1] == str(answer)
    return 0.5 * is_right + 0.5 * min(1, len(str(answer)) / max(len(text), 1)) ** 0.5 * bool(text)


def group_loss(model: torch.nn.Module, group: Group, rewards: torch.Tensor) -> torch.Tensor:
    def padded(field: str) -> torch.Tensor:
        rows = [torch.tensor(getattr(trajectory, field)) for trajectory in group]
        return pad_sequence(rows, batch_first=True).to(model.device)

    tokens, mask, sampled_logprobs = padded("token_ids"), padded("loss_mask"), padded("logprobs")
    start = group[0].loss_mask.index(True)
    logits = model(tokens, logits_to_keep=tokens.shape[1] - start + 1).logits[:, :-1]
    logprobs = logits.log_softmax(-1).gather(-1, tokens[:, start:, None]).squeeze(-1)

    advantages = ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[:, None].to(model.device)
    ratio = (logprobs - sampled_logprobs[:, start:]).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -gain[mask[:, start:]].sum() / (GROUP_SIZE * MAX_TOKENS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleet", default="policy")
    parser.add_argument("--model", default="/weights/models/SmolLM2-135M-Instruct", help="the fleet's model")
    parser.add_argument("--steps", type=int, default=12)
    flags = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0, fused=True)
    dice = random.Random(0)

    print("Waiting for the fleet to load and serve these weights...", flush=True)
    fleet = Fleet.connect(flags.fleet)
    run = fleet.begin(model, version=0)

    print("step  reward  sampled by  published  pause    step time  an answer")
    for step in range(1, flags.steps + 1):
        started = time.monotonic()
        sums = [(dice.randint(1, 9), dice.randint(1, 9)) for _ in range(PROMPTS)]
        prompts = [ask(a, b) for a, b in sums]
        groups = fleet.generate(prompts, group_size=GROUP_SIZE, max_tokens=MAX_TOKENS, seed=step * GROUP_SIZE)
        rewards = torch.tensor(
            [[score(each.text, a + b) for each in group] for group, (a, b) in zip(groups, sums, strict=True)]
        )

        for group, group_rewards in zip(groups, rewards, strict=True):
            group_loss(model, group, group_rewards).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

        publication = run.publish(model, version=step)
        sync = publication.wait()

        oldest = min(version for group in groups for each in group for version in each.versions if version)
        print(
            f"{step:4}  {rewards.mean():6.3f}  {oldest!s:10}  {publication.version!s:9}",
            f"{sync.longest_pause_seconds:5.2f} s  {time.monotonic() - started:7.1f} s",
            repr(groups[0][0].text),
            sep="  ",
            flush=True,
        )


if __name__ == "__main__":
    main()
