"""Deleting a gateway or a replica's pod loses no request."""

import asyncio
import http.client
import json
import os
import signal
import socket
import sys
from contextlib import asynccontextmanager, closing

import aiohttp
import pytest

from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from rollout_fleet.protocol.http import TOKEN_VARIABLE, bearer
from rollout_fleet.protocol.keys import derive_drain_key
from rollout_fleet.protocol.replica import DRAIN_PATH
from tests.support.generating import chunks_of
from tests.support.models.toy_serving import has_made, hold_at
from tests.support.models.toy_tokens import cold_tokens
from tests.support.processes import Process, free_port
from tests.support.rig import API_KEY, TOKEN
from tests.support.waiting import soon

PRE_STOP = bearer(derive_drain_key(TOKEN))


@pytest.fixture
def shutdown_seconds():
    return 30


@pytest.fixture
async def gateway(rig, replica, tmp_path, shutdown_seconds):
    """A process of its own, so that it can be sent SIGTERM."""
    port = free_port()
    flags = ["--fleet=policy", "--agents=127.0.0.1", f"--agent-port={replica.server.port}"]
    flags += ["--host=127.0.0.1", f"--port={port}", f"--shutdown-seconds={shutdown_seconds}"]
    command = [sys.executable, "-m", "rollout_fleet.gateway", *flags]
    process = Process(command, tmp_path / "gateway.log", {TOKEN_VARIABLE: TOKEN})
    process.port, process.url = port, f"http://127.0.0.1:{port}"
    try:
        await soon(lambda: answers(rig, process), 60, 0.05)
        yield process
    finally:
        process.kill()


async def answers(rig, gateway):
    try:
        async with rig.session.get(gateway.url + "/health") as response:
            return response.ok
    except aiohttp.ClientError:
        return False


async def test_a_gateway_that_is_deleted_has_each_caller_close_its_own_connection(rig, replica, gateway):
    async def complete(session, **more):
        body = {"prompt": [1], "max_tokens": 10, **more}
        async with session.post(
            gateway.url + "/v1/completions", json=body, headers=bearer(TOKEN)
        ) as response:
            return response.status, '"length"' in await response.text(), response.headers.get("Connection")

    async def is_closed():
        return not await answers(rig, gateway)

    async with aiohttp.ClientSession() as idle, aiohttp.ClientSession() as busy:
        assert await complete(idle) == (200, True, None)
        hold_at(replica.simulated, 5)
        stream = asyncio.create_task(complete(busy, stream=True))
        await soon(lambda: has_made(replica.simulated, 5))
        os.kill(gateway.pid, signal.SIGTERM)
        await soon(is_closed)
        replica.simulated.most = 10

        assert (await stream)[:2] == (200, True)
        assert [await complete(idle), await complete(busy)] == [(200, True, "close")] * 2
        await soon(lambda: not gateway.is_running(), 4)


@asynccontextmanager
async def unread_answer(replica, gateway, stream):
    """Yields a response that is wholly sampled, and most of which the gateway's kernel has yet to send."""
    connection = http.client.HTTPConnection("127.0.0.1")
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)  # the least that the kernel allows
    connection.sock.connect(("127.0.0.1", gateway.port))
    body = json.dumps({"prompt": [1], "max_tokens": 200, "logprobs": 0, "stream": stream})
    connection.request("POST", "/v1/completions", body, bearer(TOKEN) | {"Connection": "close"})

    with closing(connection), await asyncio.to_thread(connection.getresponse) as response:
        await soon(lambda: not replica.simulated.sequences)
        yield response


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has pods, and lists what is yet to be sent.")
@pytest.mark.parametrize("stream", [False, True])
async def test_a_deleted_gateway_stays_until_a_slow_caller_has_its_whole_answer(replica, gateway, stream):
    """The pod's network ends with the gateway, and so does whatever the kernel had yet to send."""
    async with unread_answer(replica, gateway, stream) as response:
        os.kill(gateway.pid, signal.SIGTERM)
        await asyncio.sleep(1.5)

        assert gateway.is_running()
        assert b'"length"' in await asyncio.to_thread(response.read)
    await soon(lambda: not gateway.is_running(), 4)


@pytest.mark.parametrize("shutdown_seconds", [1])
async def test_a_caller_that_never_reads_holds_a_deleted_gateway_only_until_its_deadline(replica, gateway):
    async with unread_answer(replica, gateway, stream=False):
        os.kill(gateway.pid, signal.SIGTERM)
        await soon(lambda: not gateway.is_running(), 5)


@pytest.mark.virtual_time
@pytest.mark.parametrize("state", [FleetState.ASLEEP, FleetState.PAUSED])
async def test_the_requests_of_a_stopped_pod_move_as_soon_as_it_is_deleted(rig, replica, fleet, state):
    hold_at(replica.simulated, 5)
    url, body = rig.gateway.url + "/v1/completions", {"prompt": [1], "max_tokens": 10}
    stream = await rig.session.post(url, json=body | {"stream": True})
    whole = asyncio.ensure_future(rig.session.post(url, json=body))
    await soon(lambda: len(replica.simulated.sequences) == 2 and has_made(replica.simulated, 5))
    if state is FleetState.ASLEEP:
        await replica.sleep(pause_policy=PausePolicy.KEEP)
    else:
        await replica.direct(state=state, pause_policy=PausePolicy.KEEP)
    await rig.add_replica()
    async with asyncio.timeout(5), rig.session.post(replica.server.url + DRAIN_PATH, headers=PRE_STOP):
        chunks = [*chunks_of(await stream.text()), await (await whole).json()]

    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == cold_tokens(0, 10) * 2
    await soon(lambda: not replica.simulated.sequences)


@pytest.mark.parametrize(
    ("headers", "status"),
    [({}, 401), (bearer(API_KEY), 401), (bearer(derive_drain_key("other")), 401), (PRE_STOP, 204)],
    ids=["no key", "the API key", "another fleet's", "its own"],
)
async def test_a_drain_takes_its_key_even_from_inside_the_pod(rig, replica, headers, status):
    async with rig.session.post(replica.server.url + DRAIN_PATH, headers=headers) as response:
        assert (response.status, (await replica.agent_status()).in_rotation) == (status, status == 401)


async def test_the_drain_key_opens_no_other_route(rig, replica):
    async with rig.session.post(replica.server.url + "/abort_requests", headers=PRE_STOP) as response:
        assert response.status == 401
