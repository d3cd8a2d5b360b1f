"""Requests that tests send through a fleet's client, to a real engine or a simulated one."""

import asyncio
import json

from tests.support.waiting import soon

PROMPT = list(range(2, 102))
"""It fills three blocks of the prefix cache, which is 96 tokens."""
ENDLESS = {"max_tokens": 3000, "ignore_eos": True}


async def sample(fleet, prompt=PROMPT, **sampling):
    """Returns one short trajectory."""
    ((trajectory,),) = await fleet.generate(prompt, **({"max_tokens": 8, "ignore_eos": True} | sampling))
    return trajectory


async def start_generating(fleet, replica, prompt=PROMPT, group_size=1, **sampling):
    """Returns a task for a group of trajectories, once they have a few tokens each."""

    async def generate():
        (group,) = await fleet.generate(prompt, group_size=group_size, **(ENDLESS | sampling))
        return group

    return await start_decoding(await replica.engine(), generate(), tokens=8 * group_size)


async def start_decoding(engine, request, tokens=8):
    """Runs the coroutine `request` as a task, and returns that once the engine has made so many tokens."""
    enough = (await engine.stats()).tokens_generated + tokens
    task = asyncio.create_task(request)

    async def has_begun():
        return task.done() or (await engine.stats()).tokens_generated >= enough

    await soon(has_begun, 60)
    return task


def chunks_of(stream):
    """Returns the JSON chunks in the text of an event stream."""
    events = [event.removeprefix("data: ") for event in stream.split("\n\n") if event]
    return [json.loads(event) for event in events if event != "[DONE]"]
