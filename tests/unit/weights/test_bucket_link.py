"""A bucket behind a poor link. obstore is real, and the server is a stand-in that misbehaves on demand."""

import asyncio
import time
from collections import Counter

import pytest
from aiohttp import web
from obstore.store import AzureStore

from rollout_fleet.weights.store import bucket, bucket_client
from rollout_fleet.weights.store.paths import open_store
from tests.support.servers import s3

HEADERS = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


class Server:
    """It knows whole objects only. `before` may delay a request, or answer in its place."""

    def __init__(self):
        self.objects, self.calls, self.uploads, self.most_uploads = {}, Counter(), 0, 0
        self.seconds_per_read = 0

    async def before(self, request):
        return None

    async def handle(self, request):
        self.calls[request.method] += 1
        if (answer := await self.before(request)) is not None:
            return answer
        if request.method == "PUT":
            if request.headers.get("If-None-Match") and request.path in self.objects:
                return web.Response(status=412)
            self.objects[request.path] = await self._read_slowly(request)
            return web.Response(headers=HEADERS)
        if (data := self.objects.get(request.path)) is None:
            return web.Response(status=404)
        if request.method == "HEAD":
            return web.Response(body=data, headers=HEADERS)
        whole = {"Content-Range": f"bytes 0-{len(data) - 1}/{len(data)}"}
        return web.Response(status=206, body=data, headers=HEADERS | whole)

    async def _read_slowly(self, request):
        self.uploads += 1
        self.most_uploads, data = max(self.most_uploads, self.uploads), b""
        async for chunk in request.content.iter_chunked(2**16):
            data += chunk
            await asyncio.sleep(self.seconds_per_read)
        self.uploads -= 1
        return data


@pytest.fixture
async def server(rig, monkeypatch):
    server, app = Server(), web.Application()
    app.router.add_route("*", "/{path:.*}", server.handle)
    for name, value in s3.variables((await rig.serve(app)).url).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bucket_client, "_MAX_BACKOFF_SECONDS", 0.11)
    return server


def in_bucket(method, *arguments):
    return asyncio.to_thread(getattr(open_store("s3://weights"), method), *arguments)


def failing(server, status, count):
    async def before(request):
        is_failing = request.method == "PUT" and server.calls["PUT"] <= count
        return web.Response(status=status) if is_failing else None

    return before


async def test_retries_go_on_past_the_tenth(server):
    server.before = failing(server, 503, 12)
    await in_bucket("write", "file", b"data")

    assert server.objects == {"/weights/file": b"data"}


@pytest.mark.parametrize(("status", "cause"), [(503, "503"), (409, "met another write")])
async def test_retries_end_at_their_deadline(server, monkeypatch, status, cause):
    monkeypatch.setattr(bucket_client, "RETRY_SECONDS", 0.5)
    server.before, started = failing(server, status, 10**6), time.monotonic()
    with pytest.raises(OSError, match=cause):
        await in_bucket("create_once", "file", b"data")

    assert time.monotonic() - started >= 0.5


async def test_a_conflict_is_tried_again_and_only_a_file_that_is_there_wins(server):
    server.before = failing(server, 409, 2)

    assert await in_bucket("create_once", "file", b"first") is None
    assert await in_bucket("create_once", "file", b"second") == b"first"


async def test_an_upload_may_take_longer_than_a_stall_while_its_bytes_flow(server, monkeypatch):
    monkeypatch.setattr(bucket_client, "_STALL_SECONDS", 0.2)
    server.seconds_per_read = 0.04
    await in_bucket("write", "file", bytes(2**20))

    assert (len(server.objects["/weights/file"]), server.calls["PUT"]) == (2**20, 1)


def test_the_parts_in_flight_meet_their_deadline_at_4_megabits(server):
    bits = 8 * bucket._PART_BYTES * bucket._PARTS_PER_FILE * bucket._FILES_AT_ONCE

    assert open_store("s3://weights").upload_store.client_options["timeout"] == "10m"
    assert bits / 4e6 < 600


async def test_only_so_many_files_are_uploaded_at_once(server, monkeypatch):
    monkeypatch.setattr(bucket, "_FILES_AT_ONCE", 2)
    server.seconds_per_read, store = 0.2, open_store("s3://weights")
    await asyncio.gather(*(asyncio.to_thread((store / name).write, "file", b"data") for name in "abcde"))

    assert (len(server.objects), server.most_uploads) == (5, 2)


async def test_a_read_that_stalls_is_given_up_and_tried_again(server, monkeypatch):
    monkeypatch.setattr(bucket_client, "_STALL_SECONDS", 0.3)
    server.objects["/weights/file"], is_over = b"data", asyncio.Event()

    async def stall_once(request):
        if server.calls["GET"] == 1:
            await is_over.wait()

    server.before = stall_once
    try:
        assert await asyncio.wait_for(in_bucket("read", "file"), 10) == b"data"
    finally:
        is_over.set()


async def test_an_error_shows_its_cause_and_no_part_of_a_long_sas_token(rig):
    """The token travels in the URL, and is long enough to push the cause out of the message."""
    guid, date = "5f1c0e52-6a0b-4c53-9d0e-2f6f3b7a8c11", "2026-01-01T00%3A00%3A00Z"
    token = f"sp=racwdl&st={date}&se={date}&skoid={guid}&sktid={guid}&skt={date}&ske={date}"
    token += f"&sks=b&skv=2022-11-02&spr=https&sv=2022-11-02&sr=c&sig={'a' * 44}"

    async def refuse(_):
        return web.Response(status=400, text="AuthorizationPermissionMismatch")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", refuse)
    endpoint = (await rig.serve(app)).url
    store = AzureStore(
        "weights", account_name="team", endpoint=endpoint, sas_key=token, client_options={"allow_http": True}
    )
    folder = bucket.BucketFolder(store, store, "az://weights", ("epoch-1", "version-1"))

    with pytest.raises(OSError, match="AuthorizationPermissionMismatch") as refusal:
        await asyncio.to_thread(folder.read_range, "rollout-fleet.json", 0, 8)
    assert guid not in str(refusal.value) and "sig=" not in str(refusal.value)
