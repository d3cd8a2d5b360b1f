"""Finds an engine that says that it is healthy, but makes no tokens."""

import asyncio

from rollout_fleet.agent.engine.errors import EngineError
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state.machine import AWAKE, ReplicaState

CHECK_SECONDS = 15
_CHECKS_BEFORE_ASKING = 4
"""After so many checks with requests and no new token, the engine gets a request of the agent's own."""
CHECKS_BEFORE_RESTART = 20
"""After so many, the engine is restarted. One step of a long prefill must take less time than these."""


async def watch_progress(replica: Replica, engine: Engine) -> None:
    """Raises EngineError once the engine has stalled. Time in a swap, a pause or a sleep does not count.

    Open requests do not show that the engine has work, since their callers may only be slow to read. So the
    agent asks for a token of its own before it gives up.
    """
    tokens = -1.0
    stalled_checks = 0
    own_request: asyncio.Task[None] | None = None
    try:
        while stalled_checks < CHECKS_BEFORE_RESTART:
            await asyncio.sleep(CHECK_SECONDS)
            has_work = replica.gate.running or stalled_checks >= _CHECKS_BEFORE_ASKING
            if not (has_work and _should_decode(replica.state)):
                continue
            before, tokens = tokens, (await engine.stats()).tokens_generated
            stalled_checks = stalled_checks + 1 if tokens == before else 0
            is_time_to_ask = stalled_checks > 0 and stalled_checks % _CHECKS_BEFORE_ASKING == 0
            if is_time_to_ask and _should_decode(replica.state):
                if own_request:
                    own_request.cancel()
                own_request = asyncio.create_task(engine.ask_for_a_token())
    finally:
        if own_request:
            own_request.cancel()
    seconds = CHECKS_BEFORE_RESTART * CHECK_SECONDS
    raise EngineError(f"The engine has requests, and made no token in {seconds:g} s.")


def _should_decode(state: ReplicaState) -> bool:
    """Returns whether a request in the engine should be getting tokens."""
    spec = state.agent_spec
    is_as_asked = state.phase in AWAKE and state.engine.pause_policy is spec.pause_policy_in_force
    return is_as_asked and not spec.freezes_requests
