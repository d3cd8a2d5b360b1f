"""A preparation that is stopped must leave no write, since a write counts as the whole version."""

import threading
from types import SimpleNamespace

import pytest
import torch

from rollout_fleet.plugin.worker.learning.live_map import LiveMap
from rollout_fleet.plugin.worker.proof.placement import Placement
from rollout_fleet.plugin.worker.strategies.jobs import Preparation
from tests.support.waiting import eventually


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_preparation_has_a_write_only_if_it_was_not_stopped_between_two_tensors(is_stopped):
    live_map = LiveMap([Placement(name, torch.zeros(100), name, 0, (1,)) for name in ("first", "second")])
    is_halfway, may_go_on = threading.Event(), threading.Event()

    def read(name):
        if name == "second":
            is_halfway.set()
            may_go_on.wait()
        return torch.eye(1, 100)[0]

    streamed = SimpleNamespace(parent=None, tensor_specs={})
    staged = SimpleNamespace(parent=None, tensor=read, changes=None, streamed=streamed)
    job = Preparation("job", live_map, lambda: staged, "digest", None)
    assert is_halfway.wait(10)
    if is_stopped:
        job._stop.set()  # `stop` would also wait for the job
    may_go_on.set()
    eventually(lambda: not job.is_running, interval=0.001)

    assert job.error is None
    assert (job.write is None, job.is_confirmed) == (is_stopped, not is_stopped)
