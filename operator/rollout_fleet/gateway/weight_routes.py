"""The routes that a publisher uses. For a fleet with no store, they pass its files on to one replica."""

import hashlib
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from rollout_fleet.gateway.routing.pool import Endpoint, Pool
from rollout_fleet.protocol import http
from rollout_fleet.protocol.upload import FIT_PATH, REPLICA_GONE, UploadRequest, UploadSlot
from rollout_fleet.runtime import randomness
from rollout_fleet.runtime.http.relay import relay
from rollout_fleet.runtime.http.server import error_response, read_body, refusal


class WeightRoutes:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession, token: str) -> None:
        self._pool = pool
        self._session = session
        self._headers = http.bearer(token)

    def add_to(self, app: web.Application) -> None:
        app.router.add_get(http.DTYPES_PATH, self._ask_any)
        app.router.add_post(FIT_PATH, self._ask_any)
        app.router.add_post(http.UPLOAD_PATH, self._begin)
        app.router.add_post(http.UPLOAD_PIECE_PATH, self._pass_piece)

    async def _ask_any(self, request: web.Request) -> web.StreamResponse:
        """Any engine that has started can answer, even one that lacks the target."""
        body = await request.read()
        await self._pool.until(self._pool.reachable)
        started = [each for each in self._pool.reachable() if each.agent_status and each.agent_status.slots]
        answer = refusal(http.UNAVAILABLE, "No engine has started.")
        for endpoint in randomness.source().sample(started, len(started)):
            with suppress(aiohttp.ClientError):
                async with self._session.request(
                    request.method, endpoint.url + request.path, data=body or None, headers=self._headers
                ) as upstream:
                    if upstream.status != 404:
                        return await relay(request, upstream)
                message = f"The replicas are too old to know {request.path}. Replace their pods."
                answer = error_response(404, "NotFoundError", message)
        return answer

    async def _begin(self, request: web.Request) -> web.Response:
        """Takes the same replica each time, since that has the versions which a delta builds on."""
        body, near = await request.read(), (await read_body(request, UploadRequest)).near
        own = [endpoint for endpoint in self._pool.reachable() if URL(endpoint.url).host == near]
        endpoint = min(own or self._pool.in_rotation() or self._pool.reachable(), key=_name_of, default=None)
        if endpoint is None:
            return refusal(http.UNAVAILABLE, "No replica can take the weights.")
        try:
            async with self._session.post(
                endpoint.url + request.path, data=body, headers=self._headers
            ) as upstream:
                answer = await upstream.read()
        except aiohttp.ClientError:
            return refusal(http.UNAVAILABLE, "The replica that takes the weights did not answer.")
        if upstream.ok:
            slot = msgspec.json.decode(answer, type=UploadSlot)
            answer = msgspec.json.encode(
                UploadSlot(slot.has_base, _name_of(endpoint), URL(endpoint.url).host or "")
            )
        return web.Response(status=upstream.status, body=answer, content_type="application/json")

    async def _pass_piece(self, request: web.Request) -> web.StreamResponse:
        def named() -> list[Endpoint]:
            return [each for each in self._pool.reachable() if _name_of(each) == request.query.get("replica")]

        body = await request.read()
        await self._pool.until(named)
        for endpoint in named():
            try:
                async with self._session.post(
                    endpoint.url + request.path, params=request.query, data=body, headers=self._headers
                ) as upstream:
                    return await relay(request, upstream)
            except aiohttp.ClientError:
                break
        return error_response(REPLICA_GONE, "ReplicaLost", "The replica that took the upload is gone.")


def _name_of(endpoint: Endpoint) -> str:
    return hashlib.blake2b(endpoint.url.encode(), digest_size=8).hexdigest()
