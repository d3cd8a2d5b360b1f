"""The routes that a publisher uses. For a fleet with no store, they pass its files on to one replica."""

import hashlib
import random
from contextlib import suppress

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from rollout_fleet.gateway.pool import HEAR_SECONDS, Member, Pool
from rollout_fleet.protocol import http
from rollout_fleet.protocol.relay import relay
from rollout_fleet.protocol.transfer import FIT_PATH, REPLICA_GONE, UploadRequest, UploadSlot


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
        await self._pool.changes.until(self._pool.reachable, HEAR_SECONDS)
        started = [each for each in self._pool.reachable() if each.report and each.report.slots]
        refusal = http.refusal(http.UNAVAILABLE, "No engine has started.")
        for member in random.sample(started, len(started)):
            with suppress(aiohttp.ClientError):
                async with self._session.request(
                    request.method, member.url + request.path, data=body or None, headers=self._headers
                ) as upstream:
                    if upstream.status != 404:
                        return await relay(request, upstream)
                message = f"The replicas are too old to know {request.path}. Replace their pods."
                refusal = http.error_response(404, "NotFoundError", message)
        return refusal

    async def _begin(self, request: web.Request) -> web.Response:
        """Takes the same replica each time, since that has the versions which a delta builds on."""
        body, near = await request.read(), (await http.read_body(request, UploadRequest)).near
        own = [member for member in self._pool.reachable() if URL(member.url).host == near]
        member = min(own or self._pool.in_rotation() or self._pool.reachable(), key=_name_of, default=None)
        if member is None:
            return http.refusal(http.UNAVAILABLE, "No replica can take the weights.")
        try:
            async with self._session.post(
                member.url + request.path, data=body, headers=self._headers
            ) as upstream:
                answer = await upstream.read()
        except aiohttp.ClientError:
            return http.refusal(http.UNAVAILABLE, "The replica that takes the weights did not answer.")
        if upstream.ok:
            slot = msgspec.json.decode(answer, type=UploadSlot)
            answer = msgspec.json.encode(
                UploadSlot(slot.has_base, _name_of(member), URL(member.url).host or "")
            )
        return web.Response(status=upstream.status, body=answer, content_type="application/json")

    async def _pass_piece(self, request: web.Request) -> web.StreamResponse:
        def named() -> list[Member]:
            return [each for each in self._pool.reachable() if _name_of(each) == request.query.get("replica")]

        body = await request.read()
        await self._pool.changes.until(named, HEAR_SECONDS)
        for member in named():
            try:
                async with self._session.post(
                    member.url + request.path, params=request.query, data=body, headers=self._headers
                ) as upstream:
                    return await relay(request, upstream)
            except aiohttp.ClientError:
                break
        return http.error_response(REPLICA_GONE, "ReplicaLost", "The replica that took the upload is gone.")


def _name_of(member: Member) -> str:
    return hashlib.blake2b(member.url.encode(), digest_size=8).hexdigest()
