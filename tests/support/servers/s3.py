"""A real S3 server on loopback, and a proxy that counts what is read from it."""

import json
import os
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from unittest import mock

from aiohttp import web
from yarl import URL

from rollout_fleet.weights.store.paths import open_store
from tests.support.processes import Process, free_port, hack_output
from tests.support.waiting import eventually

KEY, SECRET = "test-key", "test-secret"
STORE = "s3://weights/my run é%20"


def variables(endpoint, secret=SECRET):
    """Returns a client's environment. With explicit credentials, no client asks a metadata service."""
    return {
        "AWS_ENDPOINT": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": secret,
        "NO_PROXY": "127.0.0.1",
    }


@contextmanager
def running_s3(folder, host="127.0.0.1"):
    """Yields the URL of a server that has the bucket `weights`."""
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    flags = ports | {
        "dir": folder,
        "ip": host,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 512,
        "volume.max": 32,
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.localSocket": folder / "s3.sock",
        "s3.port.iceberg": 0,
    }
    command = [
        f"{hack_output('tools', 'seaweedfs')}/weed",
        "server",
        *(f"-{k}={v}" for k, v in flags.items()),
    ]
    server, url = Process(command, folder / "s3.log"), f"http://{host}:{ports['s3.port']}"

    def takes_writes():
        server.check()
        with suppress(OSError), mock.patch.dict(os.environ, variables(url)):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with suppress(urllib.error.HTTPError):
                opener.open(url)
            with suppress(urllib.error.HTTPError):
                opener.open(f"http://{host}:{ports['filer.port']}/buckets/weights/", b"")
            open_store("s3://weights").write("ready", b"yes")
            return True

    try:
        eventually(takes_writes, 120, 0.3)
        yield url
    finally:
        server.kill()


class CountingProxy:
    def __init__(self, session, upstream):
        self.bytes_read = 0
        self._session, self._upstream = session, upstream

    def build_app(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._pass_on)
        return app

    async def _pass_on(self, request):
        async with self._session.request(
            request.method,
            URL(self._upstream + request.raw_path, encoded=True),
            headers=request.headers,
            data=await request.read() or None,
            auto_decompress=False,
        ) as reply:
            body = await reply.read()
        self.bytes_read += len(body)
        headers = {name: value for name, value in reply.headers.items() if name != "Transfer-Encoding"}
        return web.Response(status=reply.status, headers=headers, body=body or None)
