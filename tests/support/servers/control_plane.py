"""A real API server, controller manager and scheduler, with no nodes."""

import os
from contextlib import contextmanager

from tests.support.kubectl import Kubectl
from tests.support.processes import ROOT, Process, hack_output
from tests.support.waiting import eventually


@contextmanager
def control_plane(state):
    """Yields the admin's kubectl."""
    state.mkdir(parents=True, exist_ok=True)
    plane = Process([ROOT / "hack/control-plane", state], state / "log")
    try:
        eventually(lambda: plane.check() or (state / "ready").exists(), 180)
        path = f"{hack_output('tools')}:{os.environ['PATH']}"
        yield Kubectl("default", {"KUBECONFIG": str(state / "kubeconfig"), "PATH": path})
    finally:
        plane.kill()
