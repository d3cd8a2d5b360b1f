"""Lets one operator act at a time.

`kubernetes.aio.leaderelection` puts no deadline on its calls, so a leader whose API server hangs would go on
acting after another has taken over.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable

from rollout_fleet.api.meta import Manifest
from rollout_fleet.kube import kinds
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.runtime import clock

log = logging.getLogger(__name__)

_RENEWALS = 8
"""In one duration."""
_TRUSTED_SHARE = 0.75
"""The holder stops after this part of the duration, so it has stopped before another may begin."""


class Lease:
    """Each side counts on its own clock from the last change that it saw, so clocks need not agree."""

    def __init__(self, kube: Kube, name: str, identity: str, seconds: int) -> None:
        self._kube = kube
        self._namespace = kube.default_namespace
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._seen: tuple[Manifest | None, float] = None, clock.monotonic()

    @contextlib.asynccontextmanager
    async def held(self, on_lapse: Callable[[], None]) -> AsyncIterator[None]:
        """Waits for its turn. `on_lapse` must stop all work before it returns."""
        log.info("Waiting for Lease %s", self._name)
        while (left := await self._claim()) is None:  # noqa: ASYNC110
            await asyncio.sleep(self._seconds / _RENEWALS)
        log.info("Leading as %s", self._identity)
        self._alarm = asyncio.get_running_loop().call_later(left, on_lapse)
        renewing = asyncio.create_task(self._renew(on_lapse))
        try:
            yield
        finally:
            self._alarm.cancel()
            renewing.cancel()
            await asyncio.wait([renewing])
            await self._update()

    async def _renew(self, on_lapse: Callable[[], None]) -> None:
        """However this ends, the last alarm stays set."""
        while True:
            await asyncio.sleep(self._seconds / _RENEWALS)
            if (more := await self._claim()) is not None:
                self._alarm.cancel()
                self._alarm = asyncio.get_running_loop().call_later(more, on_lapse)
            elif self._is_anothers:
                on_lapse()

    async def _claim(self) -> float | None:
        """Returns for how long from now this operator may act, if it may."""
        started, trusted = clock.monotonic(), self._seconds * _TRUSTED_SHARE
        try:
            async with asyncio.timeout(trusted / 2):
                found = await self._kube.get(kinds.LEASE, self._namespace, self._name)
                if not self._is_free(found and found["spec"]):
                    return None
                self._seen = await self._write(found, self._identity), started
        except (KubeError, TimeoutError) as error:
            log.warning("Cannot claim Lease %s: %s", self._name, str(error) or "timed out")
            return None
        return started + trusted - clock.monotonic()

    def _is_free(self, record: Manifest | None) -> bool:
        if record and record != self._seen[0]:
            self._seen = record, clock.monotonic()
        last, seen_at = self._seen  # of a deleted Lease too, whose holder does not know yet
        duration = (last or {}).get("leaseDurationSeconds", self._seconds)
        return not self._is_anothers or bool(clock.monotonic() > seen_at + duration)

    @property
    def _is_anothers(self) -> bool:
        return (self._seen[0] or {}).get("holderIdentity") not in (None, "", self._identity)

    async def _write(self, found: Manifest | None, holder: str) -> Manifest:
        now = clock.now().strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": self._seconds, "renewTime": now}
        if found is None:
            await self._kube.create(
                kinds.LEASE, self._namespace, {"metadata": {"name": self._name}, "spec": spec}
            )
        else:
            unchanged = {"resourceVersion": found["metadata"]["resourceVersion"]}
            await self._kube.patch(
                kinds.LEASE, self._namespace, self._name, {"metadata": unchanged, "spec": spec}
            )
        return spec

    async def _update(self) -> None:
        """So that the next need not wait out the duration."""
        for _ in range(2):  # a renewal that was cancelled may still land in between
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(self._seconds / 2):
                    found = await self._kube.get(kinds.LEASE, self._namespace, self._name)
                    if found and found["spec"].get("holderIdentity") == self._identity:
                        await self._write(found, "")
                    return
