"""What the agent does to the requests that are past the gate: resume them, freeze them or abort them."""

from rollout_fleet.agent.admission.gate import Gate
from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state.machine import CacheWoke, ReplicaState
from rollout_fleet.api.rollout_replica import KV_CACHE, PausePolicy
from rollout_fleet.runtime import clock

_ABORT_ROUNDS = 10
_ABORT_ROUND_SECONDS = 0.2
_DECODE_SECONDS = 30
_DECODE_POLL_SECONDS = 0.05


async def apply_pause_policy(
    replica: Replica, engine: Engine, *, is_resumed: bool = False
) -> PausePolicy | None:
    """Brings an engine with a proven version to the fleet's state, and returns the policy that it applied.

    The spec may change meanwhile, and the plan then asks for this again.
    """
    state = replica.state
    policy = state.agent_spec.pause_policy_in_force
    if policy is PausePolicy.ABORT:
        await abort_running(engine, replica.gate)
    if state.stays_asleep or _must_wake_in_a_swap(state):
        return policy
    if not is_resumed and (state.asleep or policy is not PausePolicy.KEEP):
        await resume(replica, engine)
    if policy is PausePolicy.KEEP:
        await engine.pause()
    return policy


async def resume(replica: Replica, engine: Engine) -> None:
    """Lets the engine decode. One that is resumed without its KV cache crashes, so that wakes first."""
    if replica.state.asleep:
        await require(engine.sleep_mode).wake(KV_CACHE)
        replica.send(CacheWoke())
    await engine.resume()


async def abort_running(engine: Engine, gate: Gate) -> None:
    """Aborts every request. It repeats, since one that has passed the gate may still be on its way."""
    with gate.held():
        for _ in range(_ABORT_ROUNDS):
            await engine.abort_all()
            if await gate.wait_until_idle(_ABORT_ROUND_SECONDS):
                return


async def let_requests_decode(engine: Engine, gate: Gate) -> None:
    """Waits for a new token, so that syncs which come faster than they land cannot starve requests."""
    if not (gate.running or gate.waiting):
        return
    before = (await engine.stats()).tokens_generated
    deadline = clock.monotonic() + _DECODE_SECONDS
    while not await gate.wait_until_idle(_DECODE_POLL_SECONDS) and clock.monotonic() < deadline:
        if (await engine.stats()).tokens_generated > before:
            return


def _must_wake_in_a_swap(state: ReplicaState) -> bool:
    """Returns whether the KV cache must sleep on, because nothing has checked what the weights compute.

    The swap to the goal that follows does that. If the goal has failed, the cache sleeps until its next try,
    since a swap on an engine that is awake takes the goal as checked. Only the base model needs no check.
    """
    is_trained = any(update and update.uri is not None for update in (state.proven, state.goal))
    return bool(state.asleep) and is_trained
