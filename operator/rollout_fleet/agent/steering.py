"""Brings an engine to the fleet's state: decoding, frozen or asleep."""

from rollout_fleet.agent.engine.abilities import require
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.swap import abort_running
from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS, PausePolicy


class Steering:
    """Waking takes three steps: the weights, then a swap that proves them, and only then the cache."""

    def __init__(self, replica: Replica, engine: Engine) -> None:
        self._replica = replica
        self._state = replica.state
        self._engine = engine

    async def follow_state(self, *, is_resumed: bool = False) -> None:
        """For a live engine. The gate has followed already, so this is for the requests past it."""
        state = self._state
        ordered, policy, stays_asleep = state.ordered, state.stopping_by, state.stays_asleep
        if policy is PausePolicy.ABORT:
            await abort_running(self._engine, self._replica.gate)
        if not stays_asleep:
            if not is_resumed and (state.asleep or policy is not PausePolicy.KEEP):
                await self.resume()
            if policy is PausePolicy.KEEP:
                await self._engine.pause()
        state.followed = ordered

    async def resume(self) -> None:
        if self._state.asleep:
            await require(self._engine.sleep_mode).wake(KV_CACHE)
            self._state.asleep = ()
        await self._engine.resume()

    async def fall_asleep(self) -> None:
        state = self._state
        with self._replica.gate.held():
            state.engine_holds = await require(self._engine.sleep_mode).sleep(state.agent_spec.sleep_level)
            state.asleep, state.live, state.followed, state.prepared = (WEIGHTS, KV_CACHE), False, None, None
            self._replica.changed()

    async def wake_weights(self) -> None:
        await require(self._engine.sleep_mode).wake(WEIGHTS)
        self._state.asleep = (KV_CACHE,)
