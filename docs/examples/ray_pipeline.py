"""A pipeline on Ray: a fleet's stream, two reward workers and two trainer ranks, joined by one queue.

The policy learns to write digits. Run it with access to the fleet:
python ray_pipeline.py [--fleet NAME] [--model NAME_OR_FOLDER] [--kill-a-worker]
"""

import argparse
import contextlib
import os
import signal
import tempfile

import ray

from rollout_fleet import Balanced, Fleet, TrajectoryQueue, WholeGroups, to_tensors
from rollout_fleet.integrations.ray import shared_queue

RANKS, GROUPS_PER_RANK, GROUP_SIZE = 2, 2, 4
TRAINER_FIELDS = [*TrajectoryQueue.TRAJECTORY_FIELDS, "reward"]


@ray.remote(num_cpus=0, max_restarts=-1)
class RewardWorker:
    def work(self, is_doomed: bool = False) -> None:
        queue = shared_queue("pipeline", lease_seconds=2 if is_doomed else 30)
        while batch := queue.get("reward", ["text"], 2, min_size=1, sampler=WholeGroups()):
            with batch:
                rewards = [sum(map(str.isdigit, text)) / max(len(text), 1) for text in batch["text"]]
                if is_doomed:
                    os.kill(os.getpid(), signal.SIGKILL)
                batch.write({"reward": rewards})


@ray.remote(num_cpus=0)
class TrainerRank:
    def __init__(self, rank: int, model: str, meeting: str) -> None:
        # Imported here, so that reward workers start without them.
        import torch
        from transformers import AutoModelForCausalLM

        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=RANKS)
        self.queue, self.sampler = shared_queue("pipeline"), Balanced(rank, RANKS, groups=True)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=2e-5, weight_decay=0)

    def step(self) -> list[int] | None:
        """Returns the indices of the prompts that it trained on, or None at the end."""
        import torch

        if not (batch := self.queue.get("train", TRAINER_FIELDS, GROUPS_PER_RANK, sampler=self.sampler)):
            return None
        with batch:
            for group in (groups := batch.to_groups()):
                self.loss(to_tensors([group])).backward()
            for weight in self.model.parameters():  # a rank's last share may be empty
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
                torch.distributed.all_reduce(weight.grad)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return [group.index for group in groups]

    def loss(self, group: dict):
        tokens, rewards = group["input_ids"], group["rewards"]
        logprobs = self.model(tokens).logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
        ratio = (logprobs - group["logprobs"][:, 1:]).exp().detach().clamp(max=2)
        advantages = (rewards - rewards.mean())[:, None]
        return -(ratio * advantages * logprobs)[group["loss_mask"][:, 1:]].sum()

    def weights(self) -> dict:
        return {name: weight.detach() for name, weight in self.model.named_parameters()}


def train(fleet: Fleet, model: str, folder: str, prompts: int, kill_a_worker: bool) -> list[int]:
    """Returns the index of each prompt that was trained on."""
    ahead = 2 * RANKS * GROUPS_PER_RANK * GROUP_SIZE
    queue = shared_queue("pipeline", f"{folder}/queue", max_rows=ahead, free_after="train")
    workers = [RewardWorker.remote() for _ in range(2)]
    ranks = [TrainerRank.remote(rank, model, f"{folder}/meeting") for rank in range(RANKS)]
    trained: list[int] = []
    try:
        run = fleet.begin(ray.get(ranks[0].weights.remote()))
        texts = (f"Count on from {number}:" for number in range(prompts))
        with run.rollouts(texts, group_size=GROUP_SIZE, max_tokens=12, queue=queue):
            if kill_a_worker:
                with contextlib.suppress(ray.exceptions.RayActorError):
                    ray.get(workers[0].work.remote(is_doomed=True))
                print(f"A reward worker died with {queue.stats().tasks['reward'].leased} rows in hand.")
            working = [worker.work.options(max_task_retries=-1).remote() for worker in workers]

            step = 0
            while None not in (shares := ray.get([rank.step.remote() for rank in ranks])):
                step += 1
                run.publish(ray.get(ranks[0].weights.remote()), version=step).wait()
                trained += [index for share in shares for index in share]
                print(f"Step {step}: the ranks trained on the prompts {shares}.", flush=True)
            ray.get(working)
    finally:
        queue.close(delete=True)
    return trained


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fleet", default="policy")
    parser.add_argument("--model", default="/weights/models/SmolLM2-135M-Instruct", help="the fleet's model")
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--kill-a-worker", action="store_true", help="in the middle of its first batch")
    flags = parser.parse_args()

    ray.init()
    with Fleet.connect(flags.fleet) as fleet, tempfile.TemporaryDirectory() as folder:
        trained = train(fleet, flags.model, folder, flags.prompts, flags.kill_a_worker)
    print(f"{len(trained)} groups were trained on, from {len(set(trained))} of {flags.prompts} prompts.")


if __name__ == "__main__":
    main()
