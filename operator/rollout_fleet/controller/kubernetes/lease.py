"""Leader election over a Lease, so that only one operator acts at a time.

`kubernetes.aio.leaderelection` would not do. It puts no deadline on its calls, so a leader whose API server
hangs would go on acting after another has taken over.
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

_RENEWALS_PER_DURATION = 8
_TRUSTED_SHARE = 0.75
"""The leader stops after this share of the duration, so it has stopped before another may begin."""


class Lease:
    """One operator's claim on the Lease.

    Each operator counts on its own clock from the last change that it saw, so their clocks need not agree.
    """

    def __init__(self, kube: Kube, name: str, identity: str, seconds: int) -> None:
        self._kube = kube
        self._namespace = kube.default_namespace
        self._name = name
        self._identity = identity
        self._seconds = seconds
        self._record: Manifest = {}
        """The last spec that was seen. It outlasts a deletion, which the holder may not know of yet."""
        self._record_seen_at = clock.monotonic()

    @contextlib.asynccontextmanager
    async def held(self, on_lapse: Callable[[], None]) -> AsyncIterator[None]:
        """Waits until this operator leads, and renews the Lease for as long as the block runs.

        It calls `on_lapse` if the Lease is lost. That function must stop all work before it returns.
        """
        log.info("Waiting for Lease %s", self._name)
        while (trusted_seconds := await self._claim()) is None:  # noqa: ASYNC110
            await asyncio.sleep(self._seconds / _RENEWALS_PER_DURATION)
        log.info("Leading as %s", self._identity)
        self._alarm = asyncio.get_running_loop().call_later(trusted_seconds, on_lapse)
        renewing = asyncio.create_task(self._keep_renewing(on_lapse))
        try:
            yield
        finally:
            self._alarm.cancel()
            renewing.cancel()
            await asyncio.wait([renewing])
            await self._release()

    async def _keep_renewing(self, on_lapse: Callable[[], None]) -> None:
        """Puts the alarm off with each renewal. If this task dies, the last alarm still goes off."""
        while True:
            await asyncio.sleep(self._seconds / _RENEWALS_PER_DURATION)
            if (trusted_seconds := await self._claim()) is not None:
                self._alarm.cancel()
                self._alarm = asyncio.get_running_loop().call_later(trusted_seconds, on_lapse)
            elif self._is_held_by_another:
                on_lapse()

    async def _claim(self) -> float | None:
        """Takes or renews the Lease. Returns for how long this operator may now act, if it may."""
        started, trusted_seconds = clock.monotonic(), self._seconds * _TRUSTED_SHARE
        try:
            async with asyncio.timeout(trusted_seconds / 2):
                found = await self._kube.get(kinds.LEASE, self._namespace, self._name)
                if found and found["spec"] and found["spec"] != self._record:
                    self._record, self._record_seen_at = found["spec"], clock.monotonic()
                if self._is_held_by_another and not self._has_expired:
                    return None
                self._record = await self._write(found, self._identity)
                self._record_seen_at = started
        except (KubeError, TimeoutError) as error:
            log.warning("Cannot claim Lease %s: %s", self._name, str(error) or "timed out")
            return None
        return started + trusted_seconds - clock.monotonic()

    @property
    def _is_held_by_another(self) -> bool:
        return self._record.get("holderIdentity") not in (None, "", self._identity)

    @property
    def _has_expired(self) -> bool:
        duration: float = self._record.get("leaseDurationSeconds", self._seconds)
        return clock.monotonic() > self._record_seen_at + duration

    async def _write(self, found: Manifest | None, holder: str) -> Manifest:
        """Names the holder, unless the Lease has changed since it was found. Returns the new spec."""
        now = clock.now().strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "leaseDurationSeconds": self._seconds, "renewTime": now}
        if found is None:
            manifest = {"metadata": {"name": self._name}, "spec": spec}
            await self._kube.create(kinds.LEASE, self._namespace, manifest)
        else:
            patch = {"metadata": {"resourceVersion": found["metadata"]["resourceVersion"]}, "spec": spec}
            await self._kube.patch(kinds.LEASE, self._namespace, self._name, patch)
        return spec

    async def _release(self) -> None:
        """Gives the Lease up, so that the next operator need not wait for it to expire."""
        # It takes a second try if a renewal that was cancelled still arrives between the read and the write.
        for _ in range(2):
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(self._seconds / 2):
                    found = await self._kube.get(kinds.LEASE, self._namespace, self._name)
                    if found and found["spec"].get("holderIdentity") == self._identity:
                        await self._write(found, "")
                    return
