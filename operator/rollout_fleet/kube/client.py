"""A thin client over `kubernetes.aio` that takes and returns plain manifests."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any, Self

import aiohttp
import msgspec
from kubernetes.aio import client

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.kinds import POD, Kind
from rollout_fleet.kube.login import log_in

_FIELD_MANAGER = "rollout-fleet"
_CALL_SECONDS = 30
_WATCH_SECONDS = 60
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class _Metadata(msgspec.Struct, rename="camel"):
    uid: str
    resource_version: str


class _Item(msgspec.Struct):
    metadata: _Metadata


class _Listing(msgspec.Struct):
    items: list[_Item] | None


class Kube:
    def __init__(self, api: Any, context: str | None, default_namespace: str) -> None:
        self._api = api
        self._context = context
        self._sockets: aiohttp.ClientSession | None = None
        self.default_namespace = default_namespace

    @classmethod
    async def connect(cls, context: str | None = None) -> Self:
        configuration = client.Configuration()
        namespace = await log_in(configuration, context)
        return cls(client.ApiClient(configuration), context, namespace)

    async def close(self) -> None:
        await self._api.close()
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
        while True:
            try:
                current = await self.get(kind, namespace, name)
                if current is None:
                    return
                yield current
                async with contextlib.aclosing(self._watch(kind, current)) as changes:
                    async for changed in changes:
                        yield changed
            except KubeError as error:
                if not error.is_transient:
                    raise
                await asyncio.sleep(1)

    async def forward_port(self, namespace: str, pod: str, port: int) -> aiohttp.ClientWebSocketResponse:
        """Opens one connection to a pod's port. `tunnel.py` speaks its protocol."""
        configuration, path = self._api.configuration, POD.path(namespace, pod, "portforward")
        _, url, headers, *_ = await self._api.param_serialize(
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
                    ssl=self._api.rest_client.ssl_context,
                    server_hostname=configuration.tls_server_name,
                    proxy=configuration.proxy,
                    heartbeat=_WATCH_SECONDS,
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            status = error.status if isinstance(error, aiohttp.ClientResponseError) else 0
            cause = "it takes the right to get and create pods/portforward" if status == 403 else error
            raise KubeError(status, f"Cannot forward a port of pod {pod}: {cause}") from error

    async def _watch(self, kind: Kind, start: Manifest) -> AsyncGenerator[Manifest]:
        metadata = start["metadata"]
        query = {
            "watch": "true",
            "fieldSelector": f"metadata.name={metadata['name']}",
            "resourceVersion": metadata["resourceVersion"],
            "timeoutSeconds": str(_WATCH_SECONDS),
        }
        path = kind.path(metadata["namespace"])
        async with self._open("GET", path, query, timeout=_WATCH_SECONDS + 10) as response:
            async for line in response.content:
                event = msgspec.json.decode(line)
                if event["type"] != "MODIFIED":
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
        async def send() -> aiohttp.ClientResponse:
            headers = {"Accept": accept, "Content-Type": content_type}
            _, url, headers, *_ = await self._api.param_serialize(
                method, path, None, list(query.items()), headers, auth_settings=["BearerToken"]
            )
            answer = await self._api.call_api(method, url, headers, body, _request_timeout=timeout)
            response: aiohttp.ClientResponse = answer.response
            return response

        try:
            response = await send()
            if response.status == 401:
                # A token from a kubeconfig's exec plugin expires, and the library does not renew it.
                response.release()
                await log_in(self._api.configuration, self._context)
                response = await send()
            async with response:
                if not response.ok:
                    raise KubeError(response.status, _message_of(await response.text(errors="replace")))
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            host = self._api.configuration.host
            raise KubeError(0, f"The API server at {host} did not answer: {error or 'timed out'}") from error


def _message_of(answer: str) -> str:
    try:
        return str(msgspec.json.decode(answer)["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return answer.strip()[:500]
