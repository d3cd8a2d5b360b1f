"""The verbs of the Kubernetes API, which take and return plain manifests."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator
from typing import Self

import aiohttp
import msgspec

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.kinds import POD, Kind, group_path
from rollout_fleet.kube.login import Login, log_in
from rollout_fleet.kube.session import ApiSession, retry_pauses
from rollout_fleet.runtime import clock

_FIELD_MANAGER = "rollout-fleet"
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
    """A client of one cluster. Every call that fails raises KubeError."""

    def __init__(self, login: Login) -> None:
        self.session = ApiSession(login)
        self.default_namespace = login.namespace

    @classmethod
    async def connect(cls, context: str | None = None) -> Self:
        """Logs in as kubectl would, with the kubeconfig's current context unless another is named."""
        return cls(await log_in(context))

    async def close(self) -> None:
        await self.session.close()

    async def get(self, kind: Kind, namespace: str, name: str) -> Manifest | None:
        """Returns the object, or None if there is none."""
        try:
            return await self.session.call("GET", kind.path(namespace, name))
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: Kind, namespace: str, *, labels: str = "", fields: str = "") -> list[Manifest]:
        query = {"labelSelector": labels, "fieldSelector": fields}
        items: list[Manifest] = (await self.session.call("GET", kind.path(namespace), query))["items"]
        return items

    async def list_versions(self, kind: Kind, namespace: str | None, *, labels: str = "") -> dict[str, str]:
        """Returns the resourceVersion of each object by its uid. It reads only their metadata."""
        query = {"labelSelector": labels}
        async with self.session.request(
            "GET", kind.path(namespace), query, accept=_METADATA_ONLY
        ) as response:
            items = msgspec.json.decode(await response.read(), type=_Listing).items or ()
        return {item.metadata.uid: item.metadata.resource_version for item in items}

    async def find_kind(self, api_version: str, name: str) -> Kind:
        """Asks the API server how it addresses objects of a kind that a user's manifest names."""
        try:
            served = (await self.session.call("GET", group_path(api_version)))["resources"]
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
        return await self.session.call("POST", kind.path(namespace), {"fieldValidation": "Strict"}, body)

    async def apply(self, kind: Kind, namespace: str, manifest: Manifest, *subresource: str) -> Manifest:
        """Applies the manifest server-side, and takes over any field that someone else has changed."""
        path = kind.path(namespace, manifest["metadata"]["name"], *subresource)
        query = {"fieldManager": _FIELD_MANAGER, "force": "true"}
        return await self.session.call(
            "PATCH", path, query, kind.type_meta() | manifest, "application/apply-patch+yaml"
        )

    async def patch(self, kind: Kind, namespace: str, name: str, patch: Manifest) -> Manifest:
        """Sends a merge patch. With `metadata.resourceVersion` in it, the patch is a compare-and-swap."""
        return await self.session.call(
            "PATCH", kind.path(namespace, name), {}, patch, "application/merge-patch+json"
        )

    async def delete(self, kind: Kind, namespace: str, name: str, uid: str, *, force: bool = False) -> None:
        """Deletes the object with that uid if it still exists, and never another that has taken its name."""
        options: Manifest = {"preconditions": {"uid": uid}} | ({"gracePeriodSeconds": 0} if force else {})
        try:
            await self.session.call("DELETE", kind.path(namespace, name), {}, options)
        except KubeError as error:
            if not error.is_gone_or_changed:
                raise

    async def follow(self, kind: Kind, namespace: str, name: str) -> AsyncGenerator[Manifest]:
        """Yields an object's present state and each later one, through outages, until it is deleted."""
        pauses = retry_pauses()
        version = expired_version = None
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
                pauses = retry_pauses()  # The watch worked, so the next one need not wait.
            await asyncio.sleep(next(pauses))

    async def forward_port(self, namespace: str, pod: str, port: int) -> aiohttp.ClientWebSocketResponse:
        """Opens one connection to a pod's port. `tunnel.py` speaks its protocol."""
        path = POD.path(namespace, pod, "portforward")
        try:
            return await self.session.open_websocket(path, {"ports": str(port)}, "v4.channel.k8s.io")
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
        async with self.session.request(
            "GET", kind.path(namespace), query, timeout=_WATCH_SECONDS + 10
        ) as response:
            if since is None and await self.get(kind, namespace, name) is None:
                return  # No event tells of a deletion just before the watch began.
            async for line in response.content:
                event = msgspec.json.decode(line)
                if event["type"] == "ERROR":
                    raise KubeError(event["object"].get("code", 500), event["object"].get("message", ""))
                if event["type"] == "DELETED":
                    return
                yield event["object"]
