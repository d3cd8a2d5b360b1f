"""Takes the agent's state machine through whole steps of a replica's life, with no engine and no I/O."""

from functools import reduce

from msgspec.structs import replace

from rollout_fleet.agent import state as events
from rollout_fleet.agent.engine.interface import EngineInfo
from rollout_fleet.agent.staging.record import Staged
from rollout_fleet.protocol.engine import BASE_DIGEST
from tests.support.models.toy_weights import LAYOUT

FRESH_ENGINE = EngineInfo(LAYOUT, ranks=1, digest=BASE_DIGEST, may_be_asleep=False)


def after(state, *happenings):
    return reduce(events.step, happenings, state)


def started(push=None, proven=None):
    """Returns the state of an agent that has read this from its state file, and has found a fresh engine."""
    return after(events.ReplicaState(push=push, proven=proven), events.EngineDescribed(FRESH_ENGINE))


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
