"""The routes of a direct transfer. They make all replicas look like one engine with many ranks."""

import asyncio
import uuid
from collections.abc import Mapping
from typing import TypeVar

import aiohttp
import msgspec
from aiohttp import web

from rollout_fleet.gateway.pool import Member, Pool
from rollout_fleet.protocol import direct, http

T = TypeVar("T")

_HEAR_SECONDS = 3
"""Another gateway may have heard of a replica, or of its group, a moment sooner."""


class _Failed(Exception):
    pass


class DirectRoutes:
    def __init__(self, pool: Pool, session: aiohttp.ClientSession, token: str) -> None:
        self._pool = pool
        self._session = session
        self._headers = http.bearer(token)

    def add_to(self, app: web.Application) -> None:
        app.router.add_get(direct.SIZE_PATH, self._size)
        app.router.add_post(direct.JOIN_PATH, self._join)
        app.add_routes(web.post(path, self._pass_on) for path in direct.CALL_PATHS)

    async def _size(self, _: web.Request) -> web.Response:
        await self._pool.changes.until(self._started, _HEAR_SECONDS)
        return http.json_response(direct.Size(sum(self._started().values())))

    async def _join(self, request: web.Request) -> web.Response:
        info = _read(await request.read(), direct.Join).init_info
        await self._pool.changes.until(self._started, _HEAR_SECONDS)
        members, offset = self._started(), info.get("rank_offset", 0)
        if not isinstance(offset, int):
            raise http.BadRequest("rank_offset must be a whole number.")
        ranks = sum(members.values())
        if not members or info.get("world_size", offset + ranks) != offset + ranks:
            return _broken_off(
                f"The fleet has {ranks} ranks now, so world_size must be {offset + ranks}, "
                f"but it is {info.get('world_size')}."
            )
        group, first, bodies = direct.Group(uuid.uuid4().hex, len(members)), 0, {}
        for member, count in members.items():
            own = info | {"rank_offset": offset + first} if "rank_offset" in info else info
            bodies[member] = msgspec.json.encode(direct.Join(own, group.name, first))
            first += count
        done = await self._tell(request.path, bodies)
        return _broken_off(done) if isinstance(done, str) else http.json_response(group)

    async def _pass_on(self, request: web.Request) -> web.Response:
        body = await request.read()
        group = _read(body, direct.Call).group

        def members() -> list[Member]:
            return [
                each for each in self._pool.reachable() if each.report and each.report.group == group.name
            ]

        if not await self._pool.changes.until(lambda: len(members()) == group.replicas, _HEAR_SECONDS):
            return _broken_off(
                f"Only {len(members())} of the {group.replicas} replicas that joined the trainer are left. "
                "Join again."
            )
        done = await self._tell(request.path, dict.fromkeys(members(), body))
        return _broken_off(done) if isinstance(done, str) else http.json_response(direct.Progress(done))

    def _started(self) -> dict[Member, int]:
        """With their ranks. One that lacks the target is among them, since a transfer is its way back."""
        members = sorted(self._pool.reachable(), key=lambda member: member.url)
        return {each: each.report.ranks for each in members if each.report and each.report.ranks}

    async def _tell(self, path: str, bodies: Mapping[Member, bytes]) -> bool | str:
        """Whether all are done, or the first fault. The others may then wait for ever, so they are left."""

        async def tell(member: Member) -> bool:
            try:
                async with self._session.post(
                    member.url + path, data=bodies[member], headers=self._headers
                ) as its:
                    answer = await its.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                raise _Failed(f"A replica was lost: {error}") from error
            if not its.ok:
                raise _Failed(http.message_of(answer))
            return msgspec.json.decode(answer, type=direct.Progress).done

        try:
            async with asyncio.TaskGroup() as tasks:
                told = [tasks.create_task(tell(member)) for member in bodies]
        except ExceptionGroup as errors:
            return str(errors.exceptions[0])
        return all(each.result() for each in told)


def _read(body: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=kind)
    except (ValueError, RecursionError) as error:
        raise http.BadRequest(f"The body is not that of a direct transfer: {error}.") from error


def _broken_off(message: str) -> web.Response:
    return http.error_response(direct.BROKEN_OFF, "TransferFailed", message)
