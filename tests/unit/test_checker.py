"""Each check of the fault suite can fail. `tests/faults` plants bugs for those that need a fleet."""

import pytest
from msgspec.structs import replace

from rollout_fleet import WeightVersion
from tests.faults import checker
from tests.faults.history import (
    Answered,
    Asked,
    Healed,
    History,
    Outage,
    Published,
    Serving,
    SyncChanged,
    UnauthorizedCall,
)

OLD, NEW = WeightVersion(1, 1), WeightVersion(1, 2)
SOUND = {
    "old": Published(1, at=0),
    "healed": Healed(["a"], 10, at=1),
    "new": Published(2, at=2),
    "asked": Asked(0, tokens=2, seconds=5, at=3),
    "serving": Serving("a", NEW, at=4),
    "answered": Answered(0, None, "length", [7, 8], [-1, -1], [OLD, NEW], OLD, at=5),
    "sync": SyncChanged("new", NEW, "Complete"),
    "outage": Outage(since=2.5, at=6),
    "unauthorized": UnauthorizedCall("/pause", 401),
}


def kinds_of_violation(tmp_path, events):
    history = History(tmp_path / "history")
    for event in events:
        history.note(event)
    return [violation.kind for violation in checker.check(history, lambda *_: ())]


def test_a_sound_history_passes(tmp_path):
    assert kinds_of_violation(tmp_path, SOUND.values()) == []


@pytest.mark.parametrize(
    ("event", "change", "kind"),
    [
        ("old", {"flaw": "it has a NaN"}, checker.FORBIDDEN_VERSION),
        ("old", {"number": 9}, checker.FORBIDDEN_VERSION),
        ("answered", {"versions": [NEW, OLD]}, checker.WENT_BACK),
        ("answered", {"finish_reason": "stop"}, checker.LOST_REQUEST),
        ("asked", {"tokens": 3}, checker.LOST_REQUEST),
        ("asked", {"seconds": 1}, checker.LOST_REQUEST),
        ("serving", {"at": 2.5}, checker.STALE_CACHE),
        ("serving", {"at": 12}, checker.STUCK),
        ("healed", {"replicas": ["a", "b"]}, checker.STUCK),
        ("sync", {"phase": "Failed"}, checker.FALSE_STATUS),
        ("outage", {"since": 3.5}, checker.STOPPED_SERVING),
        ("unauthorized", {"status": 200}, checker.LET_IN),
    ],
)
def test_one_wrong_event_is_found(tmp_path, event, change, kind):
    assert kinds_of_violation(tmp_path, (SOUND | {event: replace(SOUND[event], **change)}).values()) == [kind]


@pytest.mark.parametrize(
    ("extra", "kind"),
    [
        (SOUND["answered"], checker.LOST_REQUEST),
        (Asked(1, tokens=1, seconds=5), checker.LOST_REQUEST),
        (Serving("a", OLD), checker.WENT_BACK),
        (SyncChanged("new", NEW, "Proving"), checker.FALSE_STATUS),
    ],
)
def test_one_event_too_many_is_found(tmp_path, extra, kind):
    assert kinds_of_violation(tmp_path, [*SOUND.values(), extra]) == [kind]


def test_a_flawed_version_that_is_called_complete_is_found(tmp_path):
    flawed = [Published(3, "it has a NaN"), SyncChanged("flawed", WeightVersion(1, 3), "Complete")]

    assert kinds_of_violation(tmp_path, [*SOUND.values(), *flawed]) == [checker.FALSE_STATUS]
