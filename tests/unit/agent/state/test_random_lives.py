"""The real supervisor and swap, through long random runs of specs, bad weights, crashes and restarts.

A seed decides everything, so a failure replays. The promises are checked after every event of the state
machine, against an engine that knows what it really holds.
"""

import asyncio
import itertools
from pathlib import Path
from random import Random

import pytest
from msgspec.structs import replace

from rollout_fleet import Probe, WeightVersion
from rollout_fleet.agent.engine.errors import EngineError, ProbeFailed, ProofFailed
from rollout_fleet.agent.engine.interface import EngineInfo
from rollout_fleet.agent.replica import Replica
from rollout_fleet.agent.state import plan
from rollout_fleet.agent.state.machine import Phase, StagingChanged
from rollout_fleet.agent.state.staging_record import Staged
from rollout_fleet.agent.state.status import decoding_version
from rollout_fleet.agent.state_file import StateFile
from rollout_fleet.agent.supervisor import supervise
from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS, FleetState, PausePolicy
from rollout_fleet.api.weight_sync import ApplyMethod, InFlightPolicy
from rollout_fleet.protocol.engine import BASE_DIGEST
from rollout_fleet.protocol.replica import AgentSpec, Push, WeightUpdate
from rollout_fleet.runtime.world import World
from tests.support.models.toy_weights import LAYOUT
from tests.support.replica_states import SLEEP, SLEEP_CACHE, WAKE

pytestmark = pytest.mark.virtual_time

SEEDS, MOVES = (1, 2), 500
PROBE = Probe([1, 2], [-1.0])


class StrictEngine:
    """One engine process, which objects to any call that would harm a real one. A digest names its fault."""

    adapters = weight_transfer = None

    def __init__(self, random):
        self._random = random
        self.sleep_mode = self.preparer = self
        self.weights = BASE_DIGEST
        self.version = None
        self.asleep = set()
        self.is_paused = self.has_crashed = False

    async def _take_time(self):
        await asyncio.sleep(self._random.uniform(0, 0.02))
        if self.has_crashed:
            raise EngineError("The engine stopped.")

    async def watch_health(self):
        while not self.has_crashed:
            await asyncio.sleep(0.5)
        await self._take_time()

    async def end(self):
        self.has_crashed = True
        return True

    async def describe(self):
        await self._take_time()
        return EngineInfo(LAYOUT, 1, self.weights, may_be_asleep=bool(self.asleep))

    async def pause(self):
        await self._take_time()
        self.is_paused = True

    async def resume(self):
        await self._take_time()
        assert not self.asleep and self.weights
        self.is_paused = False

    async def sleep(self, level):
        await self._take_time()
        self.asleep, self.is_paused = {WEIGHTS, KV_CACHE}, True
        self.weights = self.weights if level == 1 else None
        return self.weights

    async def wake(self, tag):
        await self._take_time()
        self.asleep.discard(tag)
        self.is_paused = bool(self.asleep)
        assert self.is_paused or self.weights

    async def prepare(self, *_):
        await self._take_time()
        assert WEIGHTS not in self.asleep
        return self._random.random() < 0.7

    async def load(self, digest, *_):
        assert self.is_paused and WEIGHTS not in self.asleep
        self.weights = None
        await self._take_time()
        if digest.startswith("corrupt"):
            raise ProofFailed("It differs.")
        self.weights = digest
        return ApplyMethod.RELOAD

    async def reset_cache(self, *, recompute_running):
        await self._take_time()
        return True

    async def label(self, version):
        await self._take_time()
        assert self.is_paused
        self.version = version

    async def run_probe(self, *_):
        while self.is_paused:
            await self._take_time()
        if self.has_diverged:
            raise ProbeFailed("The logprobs differ.")

    async def are_logits_finite(self, _):
        await self._take_time()
        assert not self.is_paused
        return not self.has_diverged

    async def ask_for_a_token(self, _):
        pass

    abort_all = zero_kv_cache = _take_time

    @property
    def has_diverged(self):
        return self.weights.startswith("diverged")


class ThreadsOnTheLoop:
    """Runs blocking work at a random moment of virtual time, since a real thread would not replay."""

    def __init__(self, random):
        self._random = random

    def run(self, work):
        async def soon():
            await asyncio.sleep(self._random.uniform(0, 0.02))
            return work()

        return asyncio.ensure_future(soon())


class Life:
    """One replica, with this class in the place of the operator, the stager and the kubelet."""

    def __init__(self, state_file, random):
        self._state_file = state_file
        self._random = random
        self._numbers = itertools.count(1)
        self._digests = {WeightVersion(0, 0): BASE_DIGEST}
        self._with_probe = set()
        self._newest_served = WeightVersion(0, 0)
        self.spec = AgentSpec()
        self.engine = StrictEngine(random)
        self.phases = set()
        self.start_agent()

    def start_agent(self):
        self.replica = replica = Replica(self._state_file)
        send = replica.send

        def send_and_check(event):
            send(event)
            self._check_promises()

        replica.send = send_and_check
        self._loops = [
            asyncio.create_task(each) for each in (supervise(replica, self._connect), self._stage())
        ]

    async def stop_agent(self):
        for loop in self._loops:
            loop.cancel()
        for outcome in await asyncio.gather(*self._loops, return_exceptions=True):
            if isinstance(outcome, Exception):
                raise outcome

    async def push(self, **changes):
        self.spec = replace(self.spec, **changes)
        await self.replica.accept(Push(next(self._numbers), self.spec))

    def new_update(self, kind):
        version = WeightVersion(1, next(self._numbers))
        self._digests[version] = digest = f"{kind}-{version}"
        return WeightUpdate(digest, version, "file:///w", digest, self._random.choice(list(InFlightPolicy)))

    async def offer_a_candidate(self):
        update = self.new_update(self._random.choice(["good", "corrupt", "diverged"]))
        if self._random.random() < 0.3:
            self._with_probe.add(update.id)
        await self.push(target=self.replica.state.goal, candidate=update, may_swap_to=update.id)

    async def move_the_target(self):
        update = self.new_update("good")
        await self.push(target=update, candidate=None, may_swap_to=update.id)

    async def change_the_fleets_state(self):
        pause = {"state": FleetState.PAUSED, "asleep": ()}
        await self.push(
            **self._random.choice([WAKE, WAKE, pause, SLEEP, SLEEP_CACHE, SLEEP_CACHE]),
            pause_policy=self._random.choice(list(PausePolicy)),
            sleep_level=self._random.choice([1, 2]),
        )

    async def crash_the_engine(self):
        self.engine.has_crashed = True

    async def restart_the_agent(self):
        await self.stop_agent()
        self.start_agent()

    async def _connect(self):
        await asyncio.sleep(0.05)
        if self.engine.has_crashed:
            self.engine = StrictEngine(self._random)
        return self.engine

    async def _stage(self):
        replica = self.replica
        while await replica.changes.until(lambda: plan.next_to_stage(replica.state)):
            update = plan.next_to_stage(replica.state)
            await asyncio.sleep(self._random.uniform(0, 0.02))
            probe = PROBE if update.id in self._with_probe else None
            staged = Staged(update.digest, update.uri and Path(update.id), probe)
            replica.send(StagingChanged(replica.state.staging.with_staged(update.id, staged)))

    def _check_promises(self):
        state, engine = self.replica.state, self.engine
        self.phases.add(state.phase)
        if state.proven:
            assert state.proven.version >= self._newest_served, "The replica went back."
            self._newest_served = state.proven.version
        if self.replica.gate.mode.is_open:
            version = decoding_version(state)
            assert (engine.version, engine.weights, engine.asleep) == (version, self._digests[version], set())
            assert state.phase is Phase.CHECKING or not engine.has_diverged


@pytest.mark.parametrize("seed", SEEDS)
async def test_only_proven_weights_are_served_and_the_replica_always_recovers(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(StateFile, "flush", lambda _: None)  # no power is lost here, and it takes real time
    random = Random(seed)
    with World(threads=ThreadsOnTheLoop(random)).entered():
        life = Life(tmp_path / "state.json", random)
        frequencies = {
            life.offer_a_candidate: 8,
            life.change_the_fleets_state: 8,
            life.move_the_target: 2,
            life.crash_the_engine: 1,
            life.restart_the_agent: 1,
        }
        for move in random.choices(list(frequencies), list(frequencies.values()), k=MOVES):
            await move()
            await asyncio.sleep(random.choice([0, 0.03, 0.1, 0.3]))
        await life.move_the_target()
        await life.push(**WAKE)
        await asyncio.sleep(10)
        await life.stop_agent()

    state = life.replica.state
    assert (state.phase, state.proven, life.engine.is_paused) == (Phase.SERVING, life.spec.target, False)
    assert life.replica.gate.mode.is_open
    assert life.phases == set(Phase)
