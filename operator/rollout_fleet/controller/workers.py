"""Runs one worker for each fleet. Everything else only wakes it, so no two reconciles of a fleet race."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

import aiohttp

from rollout_fleet.controller.backend import Backend, BackendError
from rollout_fleet.controller.plan.views import Resources
from rollout_fleet.controller.reconciler import Reconciler
from rollout_fleet.controller.status.metrics import FLEET_METRICS
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.logs import describing

log = logging.getLogger(__name__)

FleetKey = tuple[str, str]
"""A fleet's namespace and name."""

_STUCK_SECONDS = 300
_IDLE_RESYNC_SECONDS = 10
_BUSY_RESYNC_SECONDS = 1
"""The longest time between reconciles while a sync is open, since no event marks its deadline."""
_FIRST_BACKOFF_SECONDS = 0.2
_LAST_BACKOFF_SECONDS = 15


class Workers:
    """The workers of all fleets. Each runs for as long as its fleet, or a sync that names it, exists."""

    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._workers: dict[FleetKey, _Worker] = {}

    def wake(self, key: FleetKey, open_backend: Callable[[], Backend]) -> None:
        """Has the fleet reconciled soon. `open_backend` is called only if the fleet has no worker yet."""
        if key not in self._workers:
            self._workers[key] = _Worker(key, open_backend(), self._session, lambda: self._forget(key))
        self._workers[key].woken.set()

    @property
    def fault(self) -> str | None:
        """Says which fleet's reconcile hangs, if one does. Only a restart of the operator frees it."""
        for key, worker in self._workers.items():
            if worker.is_stuck:
                return f"A reconcile of fleet {'/'.join(key)} does not end."
        return None

    async def aclose(self) -> None:
        tasks = [worker.task for worker in self._workers.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _forget(self, key: FleetKey) -> None:
        del self._workers[key]
        FLEET_METRICS.forget(*key)


class _Worker:
    """Reconciles one fleet whenever it is woken, and now and then when it is not."""

    def __init__(
        self, key: FleetKey, backend: Backend, session: aiohttp.ClientSession, on_end: Callable[[], None]
    ) -> None:
        self.woken = asyncio.Event()
        self._key = key
        self._store = backend.store
        self._reconciler = Reconciler(backend, session, self.woken.set)
        self._busy_since: float | None = None
        self.task = asyncio.create_task(self._run(on_end))

    @property
    def is_stuck(self) -> bool:
        return self._busy_since is not None and clock.monotonic() > self._busy_since + _STUCK_SECONDS

    async def _run(self, on_end: Callable[[], None]) -> None:
        backoff = _FIRST_BACKOFF_SECONDS
        try:
            while (seen := self._store.observe()).fleet or seen.syncs:
                self.woken.clear()
                observed_at, cpu_before = clock.time(), clock.cpu_time()
                if await self._reconcile_and_measure(seen):
                    backoff = _FIRST_BACKOFF_SECONDS
                    await asyncio.sleep(_seconds_of_rest(clock.cpu_time() - cpu_before))
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(_seconds_until_resync(seen, observed_at)):
                            await self.woken.wait()
                else:
                    await asyncio.sleep(backoff)
                    backoff = min(backoff * 2, _LAST_BACKOFF_SECONDS)
        finally:
            self._reconciler.close()
            on_end()

    async def _reconcile_and_measure(self, seen: Resources) -> bool:
        namespace, name = self._key
        started = self._busy_since = clock.monotonic()
        with describing(namespace=namespace, fleet=name, version=seen.fleet and seen.fleet.status.target):
            succeeded = await self._try_to_reconcile(seen)
        self._busy_since = None
        FLEET_METRICS.of(*self._key).count_reconcile(seen, clock.monotonic() - started, succeeded=succeeded)
        return succeeded

    async def _try_to_reconcile(self, seen: Resources) -> bool:
        try:
            await self._reconciler.reconcile(seen)
        except BackendError as error:
            log.warning("Fleet %s/%s: %s", *self._key, error)
            return False
        except Exception:  # One fleet's fault must not stop the others.
            log.exception("Fleet %s/%s could not be reconciled", *self._key)
            return False
        return True


def _seconds_until_resync(seen: Resources, observed_at: float) -> float:
    """Returns how long a worker waits at most. No event marks the end of a timed pause, so it wakes then."""
    usual = _BUSY_RESYNC_SECONDS if seen.open_syncs else _IDLE_RESYNC_SECONDS
    pause_end = seen.fleet.spec.paused_until if seen.fleet else None
    if pause_end is None or pause_end.timestamp() <= observed_at:
        return usual
    return min(usual, pause_end.timestamp() - clock.time())


def _seconds_of_rest(cpu_seconds: float) -> float:
    """Returns how long a worker lets changes gather after a reconcile that took so much CPU time.

    A reconcile reads every replica. Without the rest, a large fleet would pay that for each agent's change.
    """
    if cpu_seconds < 0.001:
        return 0
    return min(4 * cpu_seconds, 0.2)
