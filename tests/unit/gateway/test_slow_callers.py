"""Callers that stop reading their response, or stop sending their body."""

import asyncio
import json
import re
import socket

import pytest

from rollout_fleet.api.rollout_replica import FleetState
from rollout_fleet.gateway.guards import slow_callers
from tests.support.generating import chunks_of, sample
from tests.support.models.toy_tokens import cold_tokens
from tests.support.waiting import soon

pytestmark = pytest.mark.virtual_time

TOKENS = 3000
STREAM = {"prompt": [1], "max_tokens": TOKENS, "stream": True, "logprobs": 0}


@pytest.fixture
async def replica(rig):
    """Each chunk of its streams is large, so that a few thousand overflow the buffers of every socket."""
    replica = await rig.add_replica(slots=1, step_seconds=0)
    decode = replica.simulated._decode

    def decode_with_padding(sequence):
        sequence.id = "x" * 6000
        decode(sequence)

    replica.simulated._decode = decode_with_padding
    return replica


@pytest.fixture
async def call(rig, fleet):
    """Sends the start of a request from a bare socket, which reads only when the test does."""
    writers = []

    async def send(body, length=None):
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        connection.connect(("127.0.0.1", rig.gateway.port))
        reader, writer = await asyncio.open_connection(sock=connection)
        writers.append(writer)
        writer.write(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % (length or len(body)))
        writer.write(body)
        await writer.drain()
        return reader, writer

    yield send
    for writer in writers:
        writer.transport.abort()


@pytest.mark.parametrize("more", [{}, {"stop": "."}], ids=["followed", "passed on"])
async def test_unread_streams_hold_no_slot_delay_no_pause_and_can_be_read_later(replica, fleet, call, more):
    unread = [await call(json.dumps(STREAM | more).encode()) for _ in range(2)]
    await soon(lambda: len(replica.simulated.requests) == 2)

    assert len((await sample(fleet, timeout=20)).sampled_ids) == 8
    await replica.direct(state=FleetState.PAUSED)
    await replica.until(lambda status: status.state is FleetState.PAUSED)
    chunks = chunks_of((await unread[0][0].read()).decode().partition("\r\n\r\n")[2])
    assert [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]] == cold_tokens(0, TOKENS)


async def test_past_the_limit_the_caller_that_is_furthest_behind_is_dropped(call, monkeypatch, caplog):
    monkeypatch.setattr(slow_callers, "MAX_UNREAD_BYTES", 12 * 2**20)
    monkeypatch.setattr(slow_callers, "CATCH_UP_SECONDS", 0)
    behind, _ = await call(json.dumps(STREAM | {"max_tokens": 800}).encode())
    furthest, _ = await call(json.dumps(STREAM | {"max_tokens": 4000}).encode())
    await soon(lambda: "Dropped a caller" in caplog.text, 20)

    assert (await behind.read()).endswith(b"data: [DONE]\n\n")
    assert b"[DONE]" not in await furthest.read()


async def test_a_caller_that_reads_a_huge_response_steadily_keeps_it(replica, call, monkeypatch):
    monkeypatch.setattr(slow_callers, "MAX_UNREAD_BYTES", 2**20)
    monkeypatch.setattr(slow_callers, "CATCH_UP_SECONDS", 0.5)
    monkeypatch.setattr(slow_callers, "CATCH_UP_BYTES", 2**16)
    monkeypatch.setattr("tests.support.models.toy_tokens.text_of", lambda _: "x" * 24 * 2**20)
    reader, _ = await call(b'{"prompt": [1], "max_tokens": 1}')
    head = await reader.readuntil(b"\r\n\r\n")
    length = int(re.search(rb"Content-Length: (\d+)", head)[1])
    for _ in range(length // 2**20):
        await reader.readexactly(2**20)
        await asyncio.sleep(0.12)

    assert length > 24 * 2**20
    assert (await reader.read()).endswith(b"}")


async def test_stalled_uploads_make_way_for_one_that_arrives(call, monkeypatch):
    monkeypatch.setattr(slow_callers, "MAX_ARRIVING_BYTES", 5 * 2**19)
    body = b'{"prompt": [1], "max_tokens": 1' + b" " * 2**20
    uploads = []
    for _ in range(4):
        uploads.append(await call(body, len(body) + 1))
        await asyncio.sleep(0.25)
    for _, writer in uploads[2:]:
        writer.write(b"}")

    assert [(await reader.readline()).split()[1] for reader, _ in uploads] == [b"503", b"503", b"200", b"200"]


async def test_a_body_that_stalls_is_given_up_and_one_that_trickles_is_not(call):
    start, rest = b'{"prompt": [1]', b"       }"
    (stalled, _), (trickling, writer) = [await call(start, len(start + rest)) for _ in range(2)]
    for byte in rest:
        await asyncio.sleep(slow_callers.STALL_SECONDS / 5)
        writer.write(bytes([byte]))

    assert [(await each.readline()).split()[1] for each in (stalled, trickling)] == [b"408", b"200"]
