"""Finds an engine that says that it is healthy, and makes no tokens."""

import asyncio

from rollout_fleet.agent.engine.errors import EngineError
from rollout_fleet.agent.engine.interface import Engine
from rollout_fleet.agent.replica import Replica

LOOK_SECONDS = 15
_QUIET_LOOKS = 4
"""After so many with requests and no new token, the engine gets a request of the agent's own."""
PATIENT_LOOKS = 20
"""After so many, it is given up. One step of a long prefill must take less."""


async def watch_progress(replica: Replica, engine: Engine) -> None:
    """Raises EngineError. Time in a swap, a pause or a sleep does not count, however slow a load is.

    Open requests do not show that the engine has work, since their callers may only be slow to read.
    """
    count, quiet = -1.0, 0
    canary: asyncio.Task[None] | None = None
    try:
        while quiet < PATIENT_LOOKS:
            await asyncio.sleep(LOOK_SECONDS)
            if not (replica.state.is_decoding and (replica.gate.running or quiet >= _QUIET_LOOKS)):
                continue
            before, count = count, (await engine.stats()).tokens_generated
            quiet = quiet + 1 if count == before else 0
            if quiet and quiet % _QUIET_LOOKS == 0 and replica.state.is_decoding:
                if canary:
                    canary.cancel()
                canary = asyncio.create_task(engine.ask_for_a_token())
    finally:
        if canary:
            canary.cancel()
    raise EngineError(f"The engine has requests, and made no token in {PATIENT_LOOKS * LOOK_SECONDS:g} s.")
