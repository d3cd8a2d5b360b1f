"""The operator's liveness probe. It fails when work has stopped, which a process that answers may hide."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager

from aiohttp import web

from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.kube.kinds import Kind
from rollout_fleet.runtime.http.server import serving_page

log = logging.getLogger(__name__)

_Key = tuple[Kind, str]
"""With the object's uid."""


class WatchChecker:
    """Holds what the watches have delivered against what the API server lists.

    It finds a watch that has died, and an object that was deleted while kopf had to list its kind anew.
    """

    def __init__(self, selectors: Mapping[Kind, str]) -> None:
        self._selectors = selectors
        self._versions: dict[_Key, str] = {}
        self.fault: str | None = None

    def note(self, kind: Kind, uid: str, version: str, *, is_deleted: bool) -> None:
        if is_deleted:
            self._versions.pop((kind, uid), None)
        else:
            self._versions[kind, uid] = version

    async def audit(self, kube: Kube, namespace: str | None, seconds: float) -> None:
        """An object may lag for a moment. One that is as far behind at the next look has been missed."""
        earlier: set[tuple[_Key, str | None]] = set()
        while True:
            await asyncio.sleep(seconds)
            try:
                behind = await self._find_behind(kube, namespace)
            except KubeError as error:
                log.warning("Cannot check the watches: %s", error)
                behind = set()
            missed = sorted({kind.name for (kind, _), _ in behind & earlier})
            self.fault = f"The watch has missed changes to: {', '.join(missed)}." if missed else None
            earlier = behind

    async def _find_behind(self, kube: Kube, namespace: str | None) -> set[tuple[_Key, str | None]]:
        before = dict(self._versions)
        listed = {
            (kind, uid): version
            for kind, labels in self._selectors.items()
            for uid, version in (await kube.list_versions(kind, namespace, labels=labels)).items()
        }
        # What has moved since before the lists were made is not behind, whatever they say.
        still = (key for key in listed.keys() | before.keys() if before.get(key) == self._versions.get(key))
        return {(key, before.get(key)) for key in still if listed.get(key) != before.get(key)}


def serving_liveness(
    find_fault: Callable[[], str | None], host: str | None, port: int | None
) -> AbstractAsyncContextManager[None]:
    def render() -> web.Response:
        if fault := find_fault():
            log.error("Failing the liveness probe. %s", fault)
        return web.Response(status=503 if fault else 200, text=fault)

    return serving_page("/healthz", render, host, port)
