"""What follows from a replica's state: its gate, its status and its next action."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from rollout_fleet.agent.state import plan
from rollout_fleet.agent.state.machine import (
    DrainRequested,
    Phase,
    PreparedChanged,
    Settled,
    UpdateFailed,
    step,
)
from rollout_fleet.agent.state.status import build_agent_status, decoding_version, gate_mode
from rollout_fleet.api.rollout_replica import KV_CACHE, WEIGHTS, FleetState, PausePolicy
from rollout_fleet.protocol.http import PAUSED, UNAVAILABLE
from rollout_fleet.protocol.replica import Failure
from tests.support.replica_states import (
    EXAMPLES,
    SLEEP,
    V1,
    V2,
    WAKE,
    with_spec,
    with_staged,
    with_swap_finished,
    with_swap_started,
)

SERVING = with_staged(EXAMPLES[Phase.SERVING], V2)
FAILURE = Failure("MissingWeights", "They are gone.")


def fate_of_a_request(state):
    mode = gate_mode(state)
    if mode.refusal:
        return mode.refusal.kind
    return f"admitted at {decoding_version(state)}" if mode.is_open else "waits"


SHOWN = {
    Phase.STARTING: (UNAVAILABLE, False, (), None),
    Phase.UNPROVEN: (UNAVAILABLE, False, (), None),
    Phase.SWAPPING: ("waits", True, (), FleetState.SERVING),
    Phase.CHECKING: ("admitted at 1:2", True, (), FleetState.SERVING),
    Phase.REVERTING: ("waits", True, (), FleetState.SERVING),
    Phase.RESUMING: ("waits", True, (), FleetState.SERVING),
    Phase.SERVING: ("admitted at 1:1", True, (), FleetState.SERVING),
    Phase.PAUSED: (PAUSED, True, (), FleetState.PAUSED),
    Phase.REJECTED: (UNAVAILABLE, False, (), FleetState.SERVING),
    Phase.FALLING_ASLEEP: (PAUSED, True, (), None),
    Phase.ASLEEP: (PAUSED, True, (WEIGHTS, KV_CACHE), FleetState.ASLEEP),
    Phase.WAKING: (PAUSED, True, (KV_CACHE,), None),
    Phase.WEIGHTS_AWAKE: (PAUSED, True, (KV_CACHE,), FleetState.ASLEEP),
    Phase.RESTARTING: (UNAVAILABLE, False, (), None),
}


@pytest.mark.parametrize("phase", Phase)
def test_the_gate_and_the_status_follow_the_phase(phase):
    state = EXAMPLES[phase]
    status = build_agent_status(state, idle=True)

    assert (fate_of_a_request(state), status.in_rotation, status.asleep, status.state) == SHOWN[phase]


@pytest.mark.parametrize("phase", [Phase.FALLING_ASLEEP, Phase.ASLEEP, Phase.WAKING, Phase.WEIGHTS_AWAKE])
def test_a_request_waits_for_a_sleeping_engine_once_the_fleet_is_to_serve(phase):
    assert fate_of_a_request(with_spec(EXAMPLES[phase], **WAKE)) == "waits"


@pytest.mark.parametrize(
    ("policy", "fate", "state_with_requests"),
    [("Abort", PAUSED, None), ("Drain", PAUSED, None), ("Keep", "waits", FleetState.PAUSED)],
)
def test_a_pause_closes_the_gate_at_once_and_is_reported_once_applied(policy, fate, state_with_requests):
    asked = with_spec(SERVING, state=FleetState.PAUSED, pause_policy=PausePolicy(policy))
    applied = step(asked, Settled(PausePolicy(policy)))

    assert (fate_of_a_request(asked), build_agent_status(asked, idle=True).state) == (fate, None)
    assert build_agent_status(applied, idle=False).state is state_with_requests
    assert build_agent_status(applied, idle=True).state is FleetState.PAUSED


OUT_OF_ROTATION = {
    "it is too old": with_spec(SERVING, min_version=V2.version),
    "it is draining": step(SERVING, DrainRequested()),
    "it cannot get the target": step(with_spec(SERVING, target=V2), UpdateFailed(V2.id, FAILURE)),
    "it has other weights than the target's": with_spec(SERVING, target=replace(V1, digest="other")),
}


@pytest.mark.parametrize("case", OUT_OF_ROTATION)
def test_a_serving_replica_leaves_rotation(case):
    assert fate_of_a_request(OUT_OF_ROTATION[case]) == UNAVAILABLE


PERMITTED = with_spec(SERVING, candidate=V2, may_swap_to=V2.id)
ON_DISK = with_staged(PERMITTED, V2, Path("copy.json"))
NEXT_ACTIONS = {
    "nothing is asked": (SERVING, None),
    "a new engine loads its goal unasked": (EXAMPLES[Phase.UNPROVEN], plan.SwapTo(V1)),
    "a new engine loads before it sleeps": (with_spec(EXAMPLES[Phase.UNPROVEN], **SLEEP), plan.SwapTo(V1)),
    "a new engine that cannot load sleeps": (
        step(with_spec(EXAMPLES[Phase.UNPROVEN], **SLEEP), UpdateFailed(V1.id, FAILURE)),
        plan.FallAsleep(),
    ),
    "a candidate needs permission": (with_spec(SERVING, candidate=V2), None),
    "a candidate has permission": (PERMITTED, plan.SwapTo(V2)),
    "a failed candidate gets no second try": (step(PERMITTED, UpdateFailed(V2.id, FAILURE)), None),
    "a draining replica starts no swap": (step(PERMITTED, DrainRequested()), None),
    "the target needs permission": (with_spec(SERVING, target=V2), None),
    "the target needs none out of rotation": (
        with_spec(SERVING, target=V2, min_version=V2.version),
        plan.SwapTo(V2),
    ),
    "a swap is prepared first": (ON_DISK, plan.Prepare(ON_DISK.staging.staged[V2.id])),
    "a prepared swap goes ahead": (step(ON_DISK, PreparedChanged(V2.digest)), plan.SwapTo(V2)),
    "a pause goes before a swap": (with_spec(ON_DISK, state=FleetState.PAUSED), plan.ApplyPausePolicy()),
    "requests are stopped before a sleep": (with_spec(SERVING, **SLEEP), plan.ApplyPausePolicy()),
    "a paused engine sleeps": (with_spec(EXAMPLES[Phase.PAUSED], **SLEEP), plan.FallAsleep()),
    "sleeping weights take no swap": (with_spec(EXAMPLES[Phase.ASLEEP], may_swap_to=V1.id), None),
    "the weights wake first": (with_spec(EXAMPLES[Phase.ASLEEP], **WAKE), plan.WakeWeights()),
    "woken weights are proven again": (EXAMPLES[Phase.WAKING], plan.SwapTo(V1)),
}


@pytest.mark.parametrize("case", NEXT_ACTIONS)
def test_the_next_action(case):
    state, action = NEXT_ACTIONS[case]

    assert plan.next_action(state, idle=True) == action


@pytest.mark.parametrize("second_pause", [{"state": FleetState.PAUSED}, SLEEP], ids=["pause", "sleep"])
def test_requests_that_came_between_two_pauses_are_aborted_however_short_the_gap(second_pause):
    resumed = with_spec(EXAMPLES[Phase.PAUSED], **WAKE)

    assert gate_mode(resumed).is_open
    assert plan.next_action(with_spec(resumed, **second_pause), idle=False) == plan.ApplyPausePolicy()


def test_an_engine_that_is_drained_in_its_first_swap_never_enters_rotation():
    swapping = with_swap_started(EXAMPLES[Phase.UNPROVEN], V1)

    assert fate_of_a_request(with_swap_finished(step(swapping, DrainRequested()))) == UNAVAILABLE


def test_a_sleep_under_drain_waits_for_the_running_requests():
    state = step(with_spec(SERVING, pause_policy=PausePolicy.DRAIN, **SLEEP), Settled(PausePolicy.DRAIN))

    assert [plan.next_action(state, idle=idle) for idle in (False, True)] == [None, plan.FallAsleep()]
