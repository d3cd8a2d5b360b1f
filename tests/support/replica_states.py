"""Takes the agent's state machine through whole steps of a replica's life, with no engine and no I/O."""

from functools import reduce

from msgspec.structs import replace

from rollout_fleet import WeightVersion
from rollout_fleet.agent.engine.interface import EngineInfo
from rollout_fleet.agent.state import machine as events
from rollout_fleet.agent.state.staging_record import Staged
from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS, FleetState, PausePolicy
from rollout_fleet.protocol.engine import BASE_DIGEST
from rollout_fleet.protocol.replica import AgentSpec, Push, WeightUpdate
from tests.support.models.toy_weights import LAYOUT

FRESH_ENGINE = EngineInfo(LAYOUT, ranks=1, digest=BASE_DIGEST, may_be_asleep=False)
SLEEPING_ENGINE = EngineInfo(LAYOUT, ranks=1, digest=None, may_be_asleep=True)
V1, V2 = (WeightUpdate(f"sync-{n}", WeightVersion(1, n), f"file:///w/{n}", f"digest-{n}") for n in (1, 2))

# These are changes to a spec.
SLEEP = {"state": FleetState.ASLEEP, "asleep": (WEIGHTS, KV_CACHE)}
SLEEP_CACHE = {"state": FleetState.ASLEEP, "asleep": (KV_CACHE,)}
WAKE = {"state": FleetState.SERVING, "asleep": ()}


def after(state, *happenings):
    return reduce(events.step, happenings, state)


def started(push=None, proven=None):
    """Returns the state of an agent that has read this from its state file, and has found a fresh engine."""
    return after(events.ReplicaState(push=push, proven=proven), events.EngineDescribed(FRESH_ENGINE))


def pushed(before, generation, /, **changes):
    return events.SpecPushed(Push(generation, replace(before.agent_spec, **changes)))


def with_spec(before, /, **changes):
    return after(before, pushed(before, before.push.generation + 1, **changes))


def with_staged(state, update, path=None):
    """An update that has no digest yet gets its URI as one."""
    staged = Staged(update.digest or update.uri, path)
    return after(state, events.StagingChanged(state.staging.with_staged(update.id, staged)))


def with_swap_started(state, update):
    return after(state, events.SwapStarted(replace(update, digest=state.staging.staged[update.id].digest)))


def with_swap_finished(state):
    return _settled_on(state, state.swap.update)


def with_swap_reverted(state, failure):
    """Without a version to go back to, the engine is restarted."""
    state = after(state, events.SwapFailed(), events.UpdateFailed(state.swap.update.id, failure))
    if state.has_version:
        return _settled_on(state, state.proven)
    return after(
        state, events.EngineLost(failure.message), events.EngineEnded(), events.EngineDescribed(FRESH_ENGINE)
    )


def serving(push, update):
    """Returns the state of a replica that has started and has swapped to `update`."""
    return with_swap_finished(with_swap_started(with_staged(started(push), update), update))


def _settled_on(state, update):
    pause_policy = state.agent_spec.pause_policy_in_force
    return after(state, events.WeightsProven(update), events.Committed(update), events.Settled(pause_policy))


def _examples():
    """Yields a state in each phase, reached by real events. The target is V1, and a swap is to V2."""
    yield (starting := events.ReplicaState(push=Push(1, AgentSpec(V1))))
    yield with_staged(started(starting.push), V1)
    yield (awake := serving(starting.push, V1))
    yield (swapping := after(with_spec(awake, candidate=V2, may_swap_to=V2.id), events.SwapStarted(V2)))
    yield after(swapping, events.CheckStarted())
    yield after(swapping, events.Committed(V2))
    yield (reverting := after(swapping, events.SwapFailed()))
    yield after(reverting, events.RevertAbandoned())
    yield (paused := after(with_spec(awake, state=FleetState.PAUSED), events.Settled(PausePolicy.ABORT)))
    yield (falling_asleep := after(with_spec(paused, **SLEEP), events.SleepStarted()))
    yield (asleep := after(falling_asleep, events.FellAsleep(None)))
    yield (waking := after(with_spec(asleep, **SLEEP_CACHE), events.WeightsWoke()))
    yield with_swap_finished(with_swap_started(waking, V1))
    yield after(awake, events.EngineLost("It crashed."))


EXAMPLES = {state.phase: state for state in _examples()}
