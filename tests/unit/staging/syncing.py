"""Syncs several replicas at once, and tells which weights their simulated engines hold."""

import asyncio

from tests.support.models.toy_tokens import fingerprint
from tests.support.models.training_steps import toy_model_at


async def sync(replicas, update):
    """Returns each replica's record of its swap. The last is told first, so children wait for parents."""
    statuses = await asyncio.gather(*(replica.swap(update) for replica in reversed(replicas)))
    return [status.last_swap for status in reversed(statuses)]


def holds(replica, step):
    arrays = {name: tensor.numpy() for name, tensor in toy_model_at(step).items()}
    return replica.simulated.weights == fingerprint(arrays)
