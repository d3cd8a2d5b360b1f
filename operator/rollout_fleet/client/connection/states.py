"""Pauses, resumes, sleeps and wakes a fleet. Each call returns once the replicas have followed."""

from collections.abc import Iterable
from datetime import datetime

from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS, FleetState, PausePolicy, RolloutReplica
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import FleetError
from rollout_fleet.runtime import clock

CONTROL_SECONDS = 600
"""How long a change of state is waited for by default."""

_ALL_TAGS = frozenset({WEIGHTS, KV_CACHE})


async def pause(
    api: FleetApi,
    policy: str | None,
    until: datetime | None = None,
    *,
    timeout: float | None = CONTROL_SECONDS,
) -> None:
    """Pauses the fleet. With `until`, the pause ends by itself at that time."""
    paused_until = until.isoformat(timespec="seconds") if until else None
    await _change(api, timeout, state=FleetState.PAUSED, pausedUntil=paused_until, **_policy_field(policy))
    if until and until.timestamp() <= clock.time():
        raise FleetError("The pause ran out before the running requests had. Raise gateway.pauseSeconds.")


async def resume(api: FleetApi, *, timeout: float | None = CONTROL_SECONDS) -> None:
    await _change(api, timeout, state=FleetState.SERVING)


async def resume_until_serving(api: FleetApi, *, timeout: float | None = CONTROL_SECONDS) -> None:
    """Resumes the fleet, and then waits until a replica is in rotation."""
    await resume(api, timeout=timeout)
    await api.until(_is_serving, timeout)


async def sleep(
    api: FleetApi, level: int | None, policy: str | None, *, timeout: float | None = CONTROL_SECONDS
) -> None:
    """Puts the engines to sleep. A fleet that already sleeps cannot change its level or its policy."""
    if level not in (None, 1, 2):
        raise ValueError(
            f"The level is 1, which keeps the weights in host memory, or 2, but it is {level!r}."
        )
    fields = _policy_field(policy)
    if level:
        fields["sleepLevel"] = int(level)
    spec = (await api.read()).spec
    if WEIGHTS in spec.asleep and not fields.items() <= spec.to_manifest().items():
        raise FleetError(
            f"The fleet already sleeps at level {spec.sleep_level}, under {spec.pause_policy}. Wake it first."
        )
    await _change(api, timeout, state=FleetState.ASLEEP, **fields)


async def wake(api: FleetApi, tags: Iterable[str] | None, *, timeout: float | None = CONTROL_SECONDS) -> None:
    """Wakes the kinds of memory that vLLM's `tags` name, or all of them."""
    to_wake = _read_tags(tags)
    asleep = set((await api.read()).spec.asleep)
    still_asleep = asleep - to_wake
    if WEIGHTS in still_asleep:
        raise ValueError(f"The cache is of no use without the weights. Wake {WEIGHTS!r} first, or both.")
    if still_asleep:
        await _change(api, timeout, weightsAwake=True)
    elif asleep:
        await resume_until_serving(api, timeout=timeout)
    else:  # another caller may have begun to wake it
        await api.until(lambda fleet: fleet.status.state != "Waking", timeout)


async def _change(api: FleetApi, timeout: float | None, **fields: object) -> None:
    """Sets fields of the spec, clears what an earlier state left there, and waits for the replicas."""
    await api.patch_spec(**{"weightsAwake": False, "pausedUntil": None, **fields})
    await api.until(_has_followed, timeout)


def _has_followed(fleet: RolloutReplica) -> bool:
    spec = fleet.at(clock.time()).spec
    wanted = "WeightsAwake" if spec.asleep == (KV_CACHE,) else spec.state
    return fleet.status.state == wanted


def _is_serving(fleet: RolloutReplica) -> bool:
    """Returns whether a replica is in rotation. An engine that broke as it woke restarts, and is awaited."""
    ready = fleet.status.condition("Ready")
    if ready and ready.reason == "Lagging" and not fleet.status.ready_replicas:
        raise FleetError(f"The fleet has resumed, but cannot serve. {ready.message}")
    return fleet.status.ready_replicas > 0 or fleet.spec.replicas == 0


def _read_tags(tags: Iterable[str] | None) -> frozenset[str]:
    if tags is None:
        return _ALL_TAGS
    given = frozenset([tags] if isinstance(tags, str) else tags)
    if not given or not given <= _ALL_TAGS:
        raise ValueError(f"The tags are {WEIGHTS!r} and {KV_CACHE!r}, but these are {sorted(given)}.")
    return given


def _policy_field(policy: str | None) -> dict[str, object]:
    if policy not in (None, *PausePolicy):
        raise ValueError(f"The policy must be one of {', '.join(PausePolicy)}, but it is {policy!r}.")
    return {"pausePolicy": policy} if policy else {}
