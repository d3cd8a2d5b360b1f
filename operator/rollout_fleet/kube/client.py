"""A thin client over `kubernetes.aio` that takes and returns plain manifests."""

import asyncio
import contextlib
import random
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, Self

import aiohttp
import msgspec

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.kinds import POD, Kind, group_path
from rollout_fleet.kube.login import Login, log_in
from rollout_fleet.runtime import clock

_FIELD_MANAGER = "rollout-fleet"
_CALL_SECONDS = 30
_WATCH_SECONDS = 60
_THROTTLED_SECONDS = 60
"""How long a call is repeated while the API server answers 429."""
_FIRST_PAUSE_SECONDS = 0.25
_LAST_PAUSE_SECONDS = 2
_KEPT_LOGINS = 8
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"

_jitter = random.Random()  # the shared generator may be the trainer's, and seeded


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str
    resource_version: str


class _Item(msgspec.Struct):
    metadata: _Metadata


class _Listing(msgspec.Struct):
    items: list[_Item] | None


class Kube:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._earlier_logins: list[Login] = []
        """Calls and watches may still be open on their connections."""
        self._renewing = asyncio.Lock()
        self._sockets: aiohttp.ClientSession | None = None
        self.default_namespace = login.namespace

    @classmethod
    async def connect(cls, context: str | None = None) -> Self:
        return cls(await log_in(context))

    async def close(self) -> None:
        for login in (*self._earlier_logins, self._login):
            await login.api.close()
        if self._sockets:
            await self._sockets.close()

    async def get(self, kind: Kind, namespace: str, name: str) -> Manifest | None:
        try:
            return await self._call("GET", kind.path(namespace, name))
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: Kind, namespace: str, *, labels: str = "", fields: str = "") -> list[Manifest]:
        query = {"labelSelector": labels, "fieldSelector": fields}
        items: list[Manifest] = (await self._call("GET", kind.path(namespace), query))["items"]
        return items

    async def list_versions(self, kind: Kind, namespace: str | None, *, labels: str = "") -> dict[str, str]:
        """The resourceVersion of each object, by uid."""
        query = {"labelSelector": labels}
        async with self._open("GET", kind.path(namespace), query, accept=_METADATA_ONLY) as response:
            items = msgspec.json.decode(await response.read(), type=_Listing).items or ()
        return {item.metadata.uid: item.metadata.resource_version for item in items}

    async def find_kind(self, api_version: str, name: str) -> Kind:
        """Asks the API server how it addresses objects of a kind that a user's manifest names."""
        try:
            served = (await self._call("GET", group_path(api_version)))["resources"]
        except KubeError as error:
            if error.status != 404:
                raise
            served = []
        for resource in served:
            if resource["kind"] == name and "/" not in resource["name"]:
                return Kind(api_version, name, resource["name"], resource["namespaced"])
        raise KubeError(404, f"The cluster has no kind {name} in {api_version}.")

    async def create(self, kind: Kind, namespace: str, manifest: Manifest) -> Manifest:
        body = kind.type_meta() | manifest
        return await self._call("POST", kind.path(namespace), {"fieldValidation": "Strict"}, body)

    async def apply(self, kind: Kind, namespace: str, manifest: Manifest, *subresource: str) -> Manifest:
        """Server-side apply, taking over any field that someone else has changed."""
        path = kind.path(namespace, manifest["metadata"]["name"], *subresource)
        query = {"fieldManager": _FIELD_MANAGER, "force": "true"}
        return await self._call(
            "PATCH", path, query, kind.type_meta() | manifest, "application/apply-patch+yaml"
        )

    async def patch(self, kind: Kind, namespace: str, name: str, patch: Manifest) -> Manifest:
        """A merge patch. With `metadata.resourceVersion` in it, it is a compare-and-swap."""
        return await self._call(
            "PATCH", kind.path(namespace, name), {}, patch, "application/merge-patch+json"
        )

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str, *, force: bool = False) -> None:
        """Does nothing if that object is gone, even if another has taken its name."""
        options: Manifest = {"preconditions": {"uid": uid}} | ({"gracePeriodSeconds": 0} if force else {})
        try:
            await self._call("DELETE", kind.path(namespace, name), {}, options)
        except KubeError as error:
            if error.status not in (404, 409):
                raise

    async def follow(self, kind: Kind, namespace: str, name: str) -> AsyncGenerator[Manifest]:
        """Yields an object's present state and each later one, through outages. Ends when it is gone."""
        pauses, version, expired_version = _pauses(), None, None
        while True:
            started = clock.monotonic()
            try:
                current = await self.get(kind, namespace, name)
                if current is None:
                    return
                yield current
                version = current["metadata"]["resourceVersion"]
                since = None if version == expired_version else version
                async with contextlib.aclosing(self._watch(kind, namespace, name, since)) as changes:
                    async for changed in changes:
                        yield changed
            except KubeError as error:
                if error.status == 410:
                    expired_version = version
                elif not error.is_transient:
                    raise
            if clock.monotonic() - started > _WATCH_SECONDS / 2:
                pauses = _pauses()
            await asyncio.sleep(next(pauses))

    async def forward_port(self, namespace: str, pod: str, port: int) -> aiohttp.ClientWebSocketResponse:
        """Opens one connection to a pod's port. `tunnel.py` speaks its protocol."""
        api = (await self._valid_login()).api
        configuration, path = api.configuration, POD.path(namespace, pod, "portforward")
        _, url, headers, *_ = await api.param_serialize(
            "GET", path, None, [("ports", port)], {}, auth_settings=["BearerToken"]
        )
        # The library's own session has room for too few connections at once.
        self._sockets = self._sockets or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), trust_env=True
        )
        try:
            async with asyncio.timeout(_CALL_SECONDS):
                return await self._sockets.ws_connect(
                    url,
                    headers=headers,
                    protocols=["v4.channel.k8s.io"],
                    ssl=api.rest_client.ssl_context,
                    server_hostname=configuration.tls_server_name,
                    proxy=configuration.proxy,
                    heartbeat=_WATCH_SECONDS,
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            status = error.status if isinstance(error, aiohttp.ClientResponseError) else 0
            cause = "it takes the right to get and create pods/portforward" if status == 403 else error
            raise KubeError(status, f"Cannot forward a port of pod {pod}: {cause}") from error

    async def _watch(
        self, kind: Kind, namespace: str, name: str, since: str | None
    ) -> AsyncGenerator[Manifest]:
        """Yields the object's states after the resourceVersion `since`, or else from the present one on.

        The version of an object that has long been quiet is too old to watch from. That raises status 410.
        """
        query = {
            "watch": "true",
            "fieldSelector": f"metadata.name={name}",
            "resourceVersion": since or "",
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        async with self._open("GET", kind.path(namespace), query, timeout=_WATCH_SECONDS + 10) as response:
            if since is None and await self.get(kind, namespace, name) is None:
                return  # no event tells of a deletion just before the watch began
            async for line in response.content:
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    raise KubeError(event["object"].get("code", 500), event["object"].get("message", ""))
                if event["type"] == "DELETED":
                    return
                yield event["object"]

    async def _call(
        self,
        method: str,
        path: str,
        query: dict[str, str] | None = None,
        body: Manifest | None = None,
        content_type: str = "application/json",
    ) -> Manifest:
        async with self._open(method, path, query or {}, body, content_type) as response:
            answer: Manifest = msgspec.json.decode(await response.read())
            return answer

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: dict[str, str],
        body: Manifest | None = None,
        content_type: str = "application/json",
        timeout: float = _CALL_SECONDS,
        accept: str = "application/json",
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async def send(api: Any) -> aiohttp.ClientResponse:
            headers = {"Accept": accept, "Content-Type": content_type}
            _, url, headers, *_ = await api.param_serialize(
                method, path, None, list(query.items()), headers, auth_settings=["BearerToken"]
            )
            answer = await api.call_api(method, url, headers, body, _request_timeout=timeout)
            response: aiohttp.ClientResponse = answer.response
            return response

        try:
            async with await self._send_until_admitted(send) as response:
                if not response.ok:
                    raise KubeError(response.status, _message_of(await response.text(errors="replace")))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            host = self._login.api.configuration.host
            raise KubeError(0, f"The API server at {host} did not answer: {error or 'timed out'}") from error

    async def _send_until_admitted(
        self, send: Callable[[Any], Awaitable[aiohttp.ClientResponse]]
    ) -> aiohttp.ClientResponse:
        """The server has done nothing with a call that it answers with 401 or 429, so any may be repeated."""
        pauses, give_up = _pauses(), clock.monotonic() + _THROTTLED_SECONDS
        while True:
            login = await self._valid_login()
            response = await send(login.api)
            if response.status == 401:
                response.release()
                response = await send((await self._renew(login)).api)
            if response.status != 429:
                return response
            asked = response.headers.get("Retry-After", "")
            pause = next(pauses) + (int(asked) if asked.isdecimal() else 0)
            if clock.monotonic() + pause > give_up:
                return response
            response.release()
            await asyncio.sleep(pause)

    async def _valid_login(self) -> Login:
        return await self._renew(self._login) if self._login.has_expired else self._login

    async def _renew(self, stale: Login) -> Login:
        """A renewal makes a new client, since a connection keeps the certificate that it was opened with."""
        async with self._renewing:
            if self._login is stale:
                self._login = await log_in(stale.context)
                self._earlier_logins.append(stale)
                if len(self._earlier_logins) > _KEPT_LOGINS:
                    await self._earlier_logins.pop(0).api.close()
        return self._login


def _pauses() -> Iterator[float]:
    """Yields the seconds to wait before each further try. The first is at once."""
    yield 0
    pause = _FIRST_PAUSE_SECONDS
    while True:
        yield pause * _jitter.uniform(0.5, 1.5)
        pause = min(2 * pause, _LAST_PAUSE_SECONDS)


def _message_of(answer: str) -> str:
    try:
        return str(msgspec.json.decode(answer)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return answer.strip()[:500]
