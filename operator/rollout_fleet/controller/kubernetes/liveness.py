"""The operator's liveness probe. It fails when work has stopped, even though the process still answers."""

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
"""An object's kind and uid."""


class WatchChecker:
    """Compares what the watches have delivered with what the API server lists.

    It finds a watch that has died, and an object that was deleted while kopf had to list its kind anew.
    """

    def __init__(self, selectors: Mapping[Kind, str]) -> None:
        self._selectors = selectors
        self._versions: dict[_Key, str] = {}
        self.fault: str | None = None
        """Says which watches have missed changes, if any have."""

    def note(self, kind: Kind, uid: str, version: str, *, is_deleted: bool) -> None:
        """Records an event that a watch has delivered."""
        if is_deleted:
            self._versions.pop((kind, uid), None)
        else:
            self._versions[kind, uid] = version

    async def keep_checking(self, kube: Kube, namespace: str | None, seconds: float) -> None:
        """Checks the watches every so many seconds.

        An object may lag for a moment, so it counts as missed only if it is as far behind at the next check.
        """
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
        """Returns each object that differs from the API server's, with the version that the watch has."""
        before = dict(self._versions)
        listed = {
            (kind, uid): version
            for kind, labels in self._selectors.items()
            for uid, version in (await kube.list_versions(kind, namespace, labels=labels)).items()
        }
        # An object whose watch delivered a change while the lists were made is not behind, whatever they say.
        quiet = [key for key in listed.keys() | before.keys() if before.get(key) == self._versions.get(key)]
        return {(key, before.get(key)) for key in quiet if listed.get(key) != before.get(key)}


def serving_liveness(
    find_fault: Callable[[], str | None], host: str | None, port: int | None
) -> AbstractAsyncContextManager[None]:
    """Serves `/healthz` while the block runs. It answers 503 whenever `find_fault` names a fault."""

    def render() -> web.Response:
        if fault := find_fault():
            log.error("Failing the liveness probe. %s", fault)
        return web.Response(status=503 if fault else 200, text=fault)

    return serving_page("/healthz", render, host, port)
