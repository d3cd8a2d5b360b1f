"""Plain HTTP calls to the rig's gateway, and fleets of several replicas to send them to."""

import json

from rollout_fleet.protocol.http import COMPLETIONS_PATH, EVENT_STREAM, SLOTS_PATH
from tests.support.generating import chunks_of
from tests.support.waiting import soon

LONG = {"prompt": [1], "max_tokens": 50_000}
SHORT = {"prompt": [1], "max_tokens": 1}


async def post(rig, body, path=COMPLETIONS_PATH, **headers):
    """Returns the status, and the response's JSON or a stream's chunks. `X_A=` sends the header `X-A`."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    async with rig.session.post(rig.gateway.url + path, data=data, headers=headers) as response:
        text = await response.text()
    return response.status, chunks_of(text) if response.content_type == EVENT_STREAM else json.loads(text)


async def refusal_of(rig, body, path=COMPLETIONS_PATH):
    """Returns the status and the message of a request that fails."""
    status, response = await post(rig, body, path)
    return status, response["error"]["message"]


async def fleet_of(rig, *slots):
    """Returns a client of a new fleet, which has a replica for each number of slots."""
    for each in slots:
        await rig.add_replica(slots=each)
    return await connect(rig)


async def connect(rig):
    """Returns a client of one more gateway, once that has heard from every replica."""
    fleet = await rig.add_gateway()
    slots = sum(replica.simulated.layout.slots for replica in rig.replicas)

    async def knows_all():
        async with rig.session.get(rig.gateway.url + SLOTS_PATH) as response:
            return (await response.json())["slots"] == slots

    await soon(knows_all)
    return fleet


def loads(rig):
    """Returns how many sequences each engine has."""
    return [len(replica.simulated.sequences) for replica in rig.replicas]
