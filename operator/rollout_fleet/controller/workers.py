"""Runs one worker for each fleet. Everything else only wakes it, so nothing about one fleet ever races."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import aiohttp

from rollout_fleet.controller.plan.views import Observation
from rollout_fleet.controller.reconciler import Reconciler
from rollout_fleet.controller.specs.settings import Settings
from rollout_fleet.controller.status.metrics import METERS
from rollout_fleet.kube.client import Kube
from rollout_fleet.kube.errors import KubeError
from rollout_fleet.runtime import clock
from rollout_fleet.runtime.logs import describing

log = logging.getLogger(__name__)

FleetKey = tuple[str, str]
"""Namespace and name."""

_STUCK_SECONDS = 300
_RESYNC_SECONDS = 10
_BUSY_RESYNC_SECONDS = 1
"""While a deadline may pass or progress may be unwritten."""
_FIRST_BACKOFF, _LAST_BACKOFF = 0.2, 15


class Workers:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession, settings: Settings) -> None:
        self._kube = kube
        self._session = session
        self._settings = settings
        self._running: dict[FleetKey, tuple[asyncio.Event, asyncio.Task[None]]] = {}
        self._passing: dict[FleetKey, float] = {}

    def wake(self, key: FleetKey, observe: Callable[[], Observation]) -> None:
        if key not in self._running:
            woken = asyncio.Event()
            self._running[key] = woken, asyncio.create_task(self._work(key, observe, woken))
        self._running[key][0].set()

    @property
    def fault(self) -> str | None:
        """A pass that fails is tried again, but one that hangs would hold its fleet for ever."""
        late = (key for key, since in self._passing.items() if clock.monotonic() > since + _STUCK_SECONDS)
        return next((f"A pass over fleet {'/'.join(key)} does not end." for key in late), None)

    async def aclose(self) -> None:
        tasks = [task for _, task in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _work(self, key: FleetKey, observe: Callable[[], Observation], woken: asyncio.Event) -> None:
        reconciler = Reconciler(self._kube, self._session, self._settings, woken.set)
        backoff = _FIRST_BACKOFF
        try:
            while (seen := observe()).fleet or seen.syncs:
                woken.clear()
                observed_at = clock.time()
                self._passing[key], started = clock.monotonic(), time.thread_time()
                succeeded = await _measure_pass(key, reconciler, seen)
                del self._passing[key]
                if succeeded:
                    backoff = _FIRST_BACKOFF
                    await asyncio.sleep(_rest_after(time.thread_time() - started))
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(woken.wait(), _seconds_until_resync(seen, observed_at))
                else:
                    await asyncio.sleep(backoff)
                    backoff = min(backoff * 2, _LAST_BACKOFF)
        finally:
            reconciler.close()
            del self._running[key]
            METERS.forget(*key)


def _seconds_until_resync(seen: Observation, observed_at: float) -> float:
    """No event marks the end of a timed pause, so a pass is due then too."""
    usual = _BUSY_RESYNC_SECONDS if seen.open_syncs else _RESYNC_SECONDS
    pause_end = seen.fleet.spec.paused_until if seen.fleet else None
    if pause_end is None or pause_end.timestamp() <= observed_at:
        return usual
    return min(usual, pause_end.timestamp() - clock.time())


def _rest_after(cpu_seconds: float) -> float:
    """A pass reads every replica, so in a large fleet reports gather for four times as long as it took."""
    return 0 if cpu_seconds < 0.001 else min(4 * cpu_seconds, 0.2)


async def _measure_pass(key: FleetKey, reconciler: Reconciler, seen: Observation) -> bool:
    started = clock.monotonic()
    with describing(namespace=key[0], fleet=key[1], version=seen.fleet and seen.fleet.status.target):
        succeeded = await _succeeds(key, reconciler, seen)
    METERS.of(*key).count_pass(seen, clock.monotonic() - started, succeeded=succeeded)
    return succeeded


async def _succeeds(key: FleetKey, reconciler: Reconciler, seen: Observation) -> bool:
    try:
        await reconciler.reconcile(seen)
    except KubeError as error:
        log.warning("Fleet %s/%s: %s", *key, error)
    except Exception:  # one fleet's fault must not stop the others
        log.exception("Fleet %s/%s could not be reconciled", *key)
    else:
        return True
    return False
