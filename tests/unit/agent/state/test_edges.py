"""Every edge of the replica's state machine, and the facts that each event records."""

import itertools

import pytest

from rollout_fleet.agent.state.machine import (
    CacheWoke,
    CheckStarted,
    Committed,
    DrainRequested,
    EngineDescribed,
    EngineEnded,
    EngineLost,
    EngineState,
    Event,
    FailuresCleared,
    FellAsleep,
    GroupChanged,
    IllegalEvent,
    Phase,
    PreparedChanged,
    ReplicaState,
    RevertAbandoned,
    Settled,
    SleepStarted,
    StagingChanged,
    SwapFailed,
    SwapStarted,
    TimePassed,
    UpdateFailed,
    WeightsProven,
    WeightsWoke,
    WriteStarted,
    step,
)
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from rollout_fleet.protocol.replica import Failure
from tests.support.replica_states import (
    EXAMPLES,
    FRESH_ENGINE,
    SLEEP,
    SLEEPING_ENGINE,
    V1,
    V2,
    WAKE,
    after,
    pushed,
    with_spec,
)

FAILURE = Failure("ProofFailed", "It differs.")

AT_REST = "UNPROVEN SERVING PAUSED REJECTED WAKING WEIGHTS_AWAKE"
ALL_BUT_RESTARTING = " ".join(phase.name for phase in Phase if phase is not Phase.RESTARTING)
SAME = None
EDGES = [
    ("STARTING", EngineDescribed(FRESH_ENGINE), "UNPROVEN"),
    ("STARTING", EngineDescribed(SLEEPING_ENGINE), "ASLEEP"),
    (AT_REST, PreparedChanged(V2.digest), SAME),
    (AT_REST, SwapStarted(V2), "SWAPPING"),
    ("SWAPPING REVERTING", WriteStarted(), SAME),
    ("SWAPPING REVERTING", WeightsProven(V2), SAME),
    ("SWAPPING RESUMING", CacheWoke(), SAME),
    ("SWAPPING", CheckStarted(), "CHECKING"),
    ("SWAPPING CHECKING REVERTING", Committed(V2), "RESUMING"),
    ("SWAPPING CHECKING", SwapFailed(), "REVERTING"),
    ("REVERTING", RevertAbandoned(), "REJECTED"),
    ("RESUMING SERVING PAUSED", Settled(None), "SERVING"),
    ("RESUMING SERVING PAUSED", Settled(PausePolicy.KEEP), "PAUSED"),
    ("WAKING WEIGHTS_AWAKE", Settled(PausePolicy.KEEP), SAME),
    (AT_REST, SleepStarted(), "FALLING_ASLEEP"),
    ("FALLING_ASLEEP", FellAsleep(None), "ASLEEP"),
    ("ASLEEP", WeightsWoke(), "WAKING"),
    (ALL_BUT_RESTARTING, EngineLost("It crashed."), "RESTARTING"),
    ("RESTARTING", EngineEnded(), "STARTING"),
]
IN_ANY_PHASE = [
    pushed(ReplicaState(), 99, **SLEEP),
    TimePassed(0),
    DrainRequested(),
    StagingChanged(ReplicaState().staging),
    UpdateFailed(V2.id, FAILURE),
    FailuresCleared({V2.id}),
    GroupChanged(None),
]


def name_of(event):
    return type(event).__name__


@pytest.mark.parametrize(("sources", "event", "target"), EDGES, ids=[name_of(edge[1]) for edge in EDGES])
def test_an_event_leads_to_its_phase(sources, event, target):
    reached = {source: step(EXAMPLES[Phase[source]], event).phase.name for source in sources.split()}

    assert reached == {source: target or source for source in sources.split()}


def test_no_other_edge_exists():
    listed = {(Phase[source], name_of(event)) for sources, event, _ in EDGES for source in sources.split()}

    for phase, (_, event, _) in itertools.product(Phase, EDGES):
        if (phase, name_of(event)) not in listed:
            with pytest.raises(IllegalEvent, match=f"{phase.name} cannot take the event {name_of(event)}"):
                step(EXAMPLES[phase], event)


@pytest.mark.parametrize("event", IN_ANY_PHASE, ids=name_of)
def test_an_event_from_outside_is_taken_in_any_phase_and_leaves_it(event):
    assert [step(EXAMPLES[phase], event).phase for phase in Phase] == list(Phase)


def test_the_tables_have_every_event():
    listed = [*(event for _, event, _ in EDGES), *IN_ANY_PHASE]

    assert set(map(type, listed)) == set(Event.__subclasses__())


def test_a_restarted_agent_finishes_a_sleep_that_the_spec_still_asks_for():
    state = with_spec(EXAMPLES[Phase.STARTING], **SLEEP)

    assert step(state, EngineDescribed(SLEEPING_ENGINE)).phase is Phase.FALLING_ASLEEP


def test_a_swap_under_a_sleeping_cache_ends_with_only_the_weights_awake():
    state = after(EXAMPLES[Phase.WEIGHTS_AWAKE], SwapStarted(V2), Committed(V2))

    assert step(state, Settled(PausePolicy.ABORT)).phase is Phase.WEIGHTS_AWAKE
    assert step(with_spec(state, **WAKE), Settled(None)).phase is Phase.WAKING
    assert after(with_spec(state, **WAKE), CacheWoke(), Settled(None)).phase is Phase.SERVING


def test_a_spec_that_wakes_the_cache_cancels_the_proof():
    assert with_spec(EXAMPLES[Phase.WEIGHTS_AWAKE], **WAKE).phase is Phase.WAKING


def test_a_late_or_doubled_push_is_void():
    state = EXAMPLES[Phase.SERVING]

    for generation in (state.push.generation, state.push.generation - 1):
        assert step(state, pushed(state, generation, state=FleetState.PAUSED)) == state


def test_the_target_and_the_least_version_never_go_back():
    state = with_spec(EXAMPLES[Phase.SERVING], target=V2, min_version=V2.version)
    spec = with_spec(state, target=V1, min_version=V1.version).agent_spec

    assert (spec.target, spec.min_version) == (V2, V2.version)


def test_a_failed_candidate_gets_another_try_once_it_is_the_target():
    state = step(with_spec(EXAMPLES[Phase.SERVING], candidate=V2), UpdateFailed(V2.id, FAILURE))

    assert with_spec(state, may_swap_to=V2.id).failures == {V2.id: FAILURE}
    assert with_spec(state, target=V2, candidate=None).failures == {}


@pytest.mark.parametrize(("now", "fleet_state"), [(99.9, FleetState.PAUSED), (100, FleetState.SERVING)])
def test_a_timed_pause_ends_when_it_is_due(now, fleet_state):
    paused = with_spec(EXAMPLES[Phase.PAUSED], paused_until=100)
    later = step(paused, TimePassed(now))

    assert (later.agent_spec.state, later.push.generation) == (fleet_state, paused.push.generation)


def test_a_lost_engine_takes_its_proof_and_the_trust_in_staged_files_with_it():
    state = after(EXAMPLES[Phase.SERVING], DrainRequested(), EngineLost("It crashed."))

    assert (state.engine, state.staging.staged, state.proven) == (EngineState(), {}, V1)


def test_a_candidate_is_blamed_for_an_engine_lost_in_its_swap_and_the_goal_is_not():
    lost, swapping = EngineLost("It crashed."), EXAMPLES[Phase.SWAPPING]

    assert step(swapping, lost).failures == {V2.id: Failure("EngineFailed", "It crashed.", local=True)}
    assert step(with_spec(swapping, target=V2), lost).failures == {}


def test_nothing_is_known_of_half_written_weights():
    state = after(EXAMPLES[Phase.SERVING], PreparedChanged(V2.digest), SwapStarted(V2), WriteStarted())

    assert (state.engine.digest, state.engine.prepared) == (None, None)


def test_an_engine_that_has_no_version_yet_has_nothing_to_drain():
    assert step(EXAMPLES[Phase.SERVING], DrainRequested()).engine.is_draining
    assert not step(EXAMPLES[Phase.UNPROVEN], DrainRequested()).engine.is_draining
