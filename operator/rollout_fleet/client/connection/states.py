"""Pauses, resumes, and puts a fleet to sleep or wakes it. Each returns once the replicas have followed."""

from collections.abc import Iterable
from datetime import datetime

from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS, FleetState, PausePolicy, RolloutReplica
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError
from rollout_fleet.runtime import clock

CONTROL_SECONDS = 600


class States:
    def __init__(self, api: FleetApi, timeout: float | None = CONTROL_SECONDS) -> None:
        self._api = api
        self._timeout = timeout

    async def pause(self, policy: str | None, until: datetime | None = None) -> None:
        ending = until.isoformat(timespec="seconds") if until else None
        await self._change(state=FleetState.PAUSED, pausedUntil=ending, **_pause_policy(policy))
        if until and until.timestamp() <= clock.time():
            raise FleetError("The pause ran out before the running requests had. Raise gateway.pauseSeconds.")

    async def resume(self) -> None:
        await self._change(state=FleetState.SERVING)

    async def serve(self) -> None:
        """Resumes, and waits until a replica is in rotation."""
        await self.resume()
        await self._api.until(_serves_again, self._timeout)

    async def sleep(self, level: int | None, policy: str | None) -> None:
        if level not in (None, 1, 2):
            raise ValueError(
                f"The level is 1, which keeps the weights in host memory, or 2, but it is {level!r}."
            )
        fields = _pause_policy(policy) | ({"sleepLevel": int(level)} if level else {})
        spec = (await self._api.read()).spec
        if WEIGHTS in spec.asleep and not fields.items() <= spec.to_manifest().items():
            raise FleetError(
                f"The fleet already sleeps at level {spec.sleep_level}, under {spec.pause_policy}. "
                "Wake it first."
            )
        await self._change(state=FleetState.ASLEEP, **fields)

    async def wake(self, tags: Iterable[str] | None) -> None:
        woken = {WEIGHTS, KV_CACHE} if tags is None else {tags} if isinstance(tags, str) else set(tags)
        if not woken or not woken <= {WEIGHTS, KV_CACHE}:
            raise ValueError(f"The tags are {WEIGHTS!r} and {KV_CACHE!r}, but these are {sorted(woken)}.")
        asleep = {*(await self._api.read()).spec.asleep}
        if WEIGHTS in asleep - woken:
            raise ValueError(f"The cache is of no use without the weights. Wake {WEIGHTS!r} first, or both.")
        if asleep - woken:
            await self._change(weightsAwake=True)
        elif asleep:
            await self.serve()
        else:
            await self._api.until(lambda fleet: fleet.status.state != "Waking", self._timeout)

    async def _change(self, **fields: object) -> None:
        await self._api.patch_spec(**{"weightsAwake": False, "pausedUntil": None, **fields})
        await self._api.until(_has_followed, self._timeout)


def _has_followed(fleet: RolloutReplica) -> bool:
    spec = fleet.at(clock.time()).spec
    return fleet.status.state == ("WeightsAwake" if spec.asleep == (KV_CACHE,) else spec.state)


def _serves_again(fleet: RolloutReplica) -> bool:
    """An engine that broke as it woke is starting again, and is waited for."""
    ready = fleet.status.condition("Ready")
    if ready and ready.reason == "Lagging" and not fleet.status.ready_replicas:
        raise FleetError(f"The fleet has resumed, but cannot serve. {ready.message}")
    return fleet.status.ready_replicas > 0 or fleet.spec.replicas == 0


def _pause_policy(policy: str | None) -> dict[str, object]:
    if policy not in (None, *PausePolicy):
        raise ValueError(f"The policy must be one of {', '.join(PausePolicy)}, but it is {policy!r}.")
    return {"pausePolicy": policy} if policy else {}
