"""vLLM refuses media with several statuses. A caller gets 400 for each, from one replica."""

import pytest
from aiohttp import web

from rollout_fleet.protocol.http import CHAT_PATH
from tests.support.simulated_engine import SimulatedEngine


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (
            400,
            "The URL must be from one of the allowed domains: ['none, until allowedMediaHosts lists some']",
        ),
        (500, "Cannot load local files without `--allowed-local-media-path`."),
        (501, "Only base64 data URLs are supported for now."),
    ],
)
async def test_a_refused_url_is_the_callers_fault_and_is_not_tried_elsewhere(rig, status, message):
    calls = []

    @web.middleware
    async def refuse_chats(request, handler):
        if request.path != CHAT_PATH:
            return await handler(request)
        calls.append(request)
        return web.json_response({"error": {"message": message, "code": status}}, status=status)

    for _ in range(2):
        (app := SimulatedEngine().build_app()).middlewares.append(refuse_chats)
        await rig.add_replica((await rig.serve(app)).url)
    await rig.add_gateway()
    picture = {"type": "image_url", "image_url": {"url": "file:///picture.png"}}
    body = {"messages": [{"role": "user", "content": [picture]}]}
    async with rig.session.post(rig.gateway.url + CHAT_PATH, json=body) as response:
        assert (response.status, "allowedMediaHosts" in await response.text(), len(calls)) == (400, True, 1)
