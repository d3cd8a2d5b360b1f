"""Stands between an operator and the real API server, and misbehaves when told to."""

import asyncio
import base64
import ssl

import aiohttp
import yaml
from aiohttp import web


class ApiProxy:
    def __init__(self, kubeconfig):
        cluster = yaml.safe_load(kubeconfig.read_text())["clusters"][0]["cluster"]
        self._server = cluster["server"]
        self._tls = ssl.create_default_context(
            cadata=base64.b64decode(cluster["certificate-authority-data"]).decode()
        )
        self._watches = set()
        self._silent = set()
        self.refusal = lambda request: None
        """The status to answer a request with, in the server's place."""
        self.refused = 0
        self.withholds = b"\0"
        """Watches drop the events that contain this."""

    def silence_watches(self):
        """Those that are open stay so for ever."""
        self._silent |= self._watches

    def build_app(self):
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._forward)
        return app

    async def _forward(self, request):
        if status := self.refusal(request):
            self.refused += 1
            return web.json_response({"kind": "Status", "code": status, "message": "Refused."}, status=status)
        headers = {
            each: request.headers.get(each, "") for each in ("Authorization", "Accept", "Content-Type")
        }
        url, body = self._server + request.path_qs, await request.read()
        async with (
            aiohttp.ClientSession(read_bufsize=2**20) as session,
            session.request(request.method, url, headers=headers, data=body, ssl=self._tls) as answer,
        ):
            if "watch" not in request.query:
                return web.Response(
                    status=answer.status, body=await answer.read(), content_type="application/json"
                )
            watch = web.StreamResponse(status=answer.status)
            self._watches.add(name := object())
            await watch.prepare(request)
            async for line in answer.content:
                if not (name in self._silent or self.withholds in line):
                    await watch.write(line)
        if name in self._silent:
            await asyncio.Event().wait()
        return watch
