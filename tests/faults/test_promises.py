"""A short schedule with simulated engines. `make bench ONLY=faults` runs a long one."""

import pytest

from tests.faults import checker
from tests.faults.history import Answered, Fault, SyncChanged, UnauthorizedCall
from tests.faults.schedule import Schedule
from tests.faults.simulation import simulation


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    with simulation(tmp_path_factory.mktemp("faults")) as running:
        yield running


def test_the_promises_hold_under_every_kind_of_fault(simulated):
    history, violations = simulated.run(Schedule(faults=36, in_a_round=18), seed=1)

    assert violations == []
    assert len({fault.name for fault in history.events(Fault)}) == 18
    assert len({version for answer in history.events(Answered) for version in answer.versions}) >= 4
    assert {"Complete", "Failed"} <= {each.phase for each in history.events(SyncChanged)}
    assert history.events(UnauthorizedCall)
    assert simulated.damaged_pieces


@pytest.mark.parametrize(
    ("bug", "fault", "caught"),
    [
        ("no_salt", "freeze gateway", checker.STALE_CACHE),
        ("no_proof_after_a_restart", "kill engine", checker.FALSE_LABEL),
        ("no_fencing", "publish from a fenced trainer", checker.FORBIDDEN_VERSION),
    ],
)
def test_the_checker_catches_a_planted_bug(simulated, bug, fault, caught):
    """When a bug shows depends on timing, so the schedule goes on until it has."""
    schedule = Schedule(faults=60, in_a_round=2, only=(fault,), ends_in_outage=False, ends_at_violation=True)
    _, violations = simulated.run(schedule, seed=1, bug=bug)

    assert caught in {violation.kind for violation in violations}
