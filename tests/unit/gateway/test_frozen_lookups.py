"""Routes that no weights have a part in answer while a frozen fleet holds its tokens back."""

import asyncio

import pytest

from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from rollout_fleet.protocol.http import MODELS_PATH, TOKENIZE_PATH, bearer
from tests.support.rig import TOKEN


@pytest.mark.parametrize(("method", "path"), [("GET", MODELS_PATH), ("POST", TOKENIZE_PATH)])
async def test_a_frozen_fleet_answers_lookups_after_a_sync(rig, replica, save_weights, method, path):
    await replica.direct(state=FleetState.PAUSED, pause_policy=PausePolicy.KEEP)
    await replica.swap(save_weights(1))
    url, body = replica.server.url + path, {"prompt": "a"} if method == "POST" else None

    asking = rig.session.request(method, url, json=body, headers=bearer(TOKEN))
    async with asyncio.timeout(3), asking as reply:
        assert reply.status == 200
