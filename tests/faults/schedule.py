"""A seeded schedule of faults, in rounds. After each round the fleet must recover."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from random import Random

from tests.faults.checker import LOST_REQUEST, check, recovery_seconds, was_served_since
from tests.faults.history import Fault, Healed, Outage


@dataclass(frozen=True)
class Schedule:
    faults: int
    in_a_round: int = 20
    gap_seconds: float = 0.3
    """The mean time from the start of one fault to that of the next. They overlap."""
    longest_seconds: float = 1.5
    long_share: float = 0
    """The share of faults that last 8 to 25 s, which is longer than the Lease and the timeouts of a sync."""
    recovery_seconds: float = 60
    only: tuple[str, ...] = ()
    ends_in_outage: bool = True
    ends_at_violation: bool = False


async def run_schedule(schedule, testbed, history, random):
    """Injects the faults round by round, and then takes the control plane away.

    Each of `testbed.faults` is an async function of a random source and a duration, and undoes itself.
    """
    names = schedule.only or sorted(testbed.faults)
    # Every kind comes once before any comes again, so that even a short run meets them all.
    upcoming = itertools.chain.from_iterable(random.sample(names, len(names)) for _ in itertools.count())
    await _await_recovery(schedule, testbed, history)
    for done in range(0, schedule.faults, schedule.in_a_round):
        async with asyncio.TaskGroup() as faults:
            for name in itertools.islice(upcoming, min(schedule.in_a_round, schedule.faults - done)):
                history.note(Fault(name))
                seconds = random.uniform(0.1, 1) * schedule.longest_seconds
                if random.random() < schedule.long_share:
                    seconds = random.uniform(8, 25)
                faults.create_task(testbed.faults[name](Random(random.random()), seconds))
                await asyncio.sleep(random.uniform(0, 2 * schedule.gap_seconds))
        if not await _await_recovery(schedule, testbed, history):
            return
        found = schedule.ends_at_violation and check(history, testbed.check_tokens)
        if found and {each.kind for each in found} != {LOST_REQUEST}:  # open requests look lost
            return
    if schedule.ends_in_outage:
        async with testbed.without_control_plane():
            since = time.monotonic()
            await _until(lambda: was_served_since(history, since), schedule.recovery_seconds)
            history.note(Outage(since))
        await _await_recovery(schedule, testbed, history)


async def _await_recovery(schedule, testbed, history):
    history.note(healed := Healed(testbed.replicas, schedule.recovery_seconds))
    return await _until(lambda: recovery_seconds(history, healed) < float("inf"), healed.seconds)


async def _until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.2)
    return condition()
