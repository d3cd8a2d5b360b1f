"""A trainer and a reward worker that read a stream through a queue."""

import asyncio

from rollout_fleet import TrajectoryQueue, WeightVersion, WholeGroups
from tests.support.models.toy_serving import model

FIELDS = TrajectoryQueue.TRAJECTORY_FIELDS


def prompts(count):
    return [f"p{number}" for number in range(count)]


class Trainer:
    """Runs the manual's loop, and notes each group's prompt, and how stale the group was."""

    def __init__(self, run, queue, step=0, fields=FIELDS, limit=None):
        self.run = run
        self.queue = queue
        self.step = step
        self.fields = fields
        self.limit = limit
        """The max_staleness that it gives in its own reads."""
        self.prompts = []
        self.staleness = []

    async def train(self, steps=1000, size=4):
        for _ in range(steps):
            version = WeightVersion(self.run.epoch, self.step)
            limit = {} if self.limit is None else {"version": version, "max_staleness": self.limit}
            batch = await asyncio.to_thread(
                self.queue.get, "train", self.fields, size, sampler=WholeGroups(), timeout=30, **limit
            )
            if not batch:
                return
            with batch:
                for group in batch.to_groups():
                    oldest = min(each.oldest_version for each in group)
                    assert oldest.epoch == self.run.epoch
                    self.prompts.append(group.index)
                    self.staleness.append(self.step - oldest.version)
                await asyncio.sleep(0.05)  # training is slower than sampling
            self.step += 1
            await self.run.publish(model(self.step), version=self.step)


def score(queue, size):
    while batch := queue.get("reward", "text", size, timeout=30):
        with batch:
            batch.write({"reward": [1.0] * len(batch)})
