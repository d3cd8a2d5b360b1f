"""Fleets of the tiny Llama in the local cluster, and checks of what they serve."""

import contextlib
import os

from rollout_fleet.api.meta import FLEET_LABEL
from rollout_fleet.controller.specs.merge import merge
from tests.support.kubectl import fleet_manifest
from tests.support.models.tiny_llama import TOLERANCE, logprob_error

PROMPT = list(range(2, 102))

AS_THE_WRITER = {"securityContext": {"runAsUser": os.getuid(), "runAsNonRoot": os.getuid() != 0}}
"""Only its owner can read a file that safetensors saved, so the manual has the pods run as that user."""

_SHARED_CACHE = {
    "volumes": [{"name": "shared-cache", "hostPath": {"path": "/tmp"}}],
    "containers": [{"name": "engine", "volumeMounts": [{"name": "shared-cache", "mountPath": "/shared"}]}],
}
"""With an empty cache, vLLM imports itself again in another process, only to inspect the model's class."""


def tiny_fleet_manifest(name, model, **spec):
    """Returns a fleet whose weight store is the claim `weights`."""
    engine = {
        "device": "cpu",
        "dtype": "float32",
        "maxNumSeqs": 32,
        "extraArgs": ["--kv-cache-memory-bytes=64M"],
        "env": [{"name": "VLLM_CACHE_ROOT", "value": "/shared/vllm"}],
    }
    store = {"uri": "file:///weights", "claimName": "weights"}
    spec["podTemplate"] = merge({"spec": AS_THE_WRITER | _SHARED_CACHE}, spec.get("podTemplate", {}))
    return fleet_manifest(name, model=str(model), engine=engine, weightStore=store, **spec)


def storeless_fleet_manifest(name, model, **spec):
    """Returns a fleet with no weight store. Only its engines mount the claim, to read the base model."""
    pod = {
        "volumes": [{"name": "models", "persistentVolumeClaim": {"claimName": "weights"}}],
        "containers": [{"name": "engine", "volumeMounts": [{"name": "models", "mountPath": "/weights"}]}],
    }
    host_copy = {"medium": "Memory", "modelSize": "2Mi"}
    manifest = tiny_fleet_manifest(name, model, hostCopy=host_copy, podTemplate={"spec": pod}, **spec)
    del manifest["spec"]["weightStore"]
    return manifest


@contextlib.contextmanager
def applied(kubectl, manifest):
    """Creates a fleet, and deletes it afterwards."""
    kubectl.apply(manifest)
    try:
        yield
    finally:
        delete_fleet(kubectl, manifest["metadata"]["name"])


def delete_fleet(kubectl, name):
    """Returns once the fleet's pods are gone. Their logs are printed first, for the report of a failure."""
    selector = f"--selector={FLEET_LABEL}={name}"
    print(kubectl("logs", selector, "--all-containers", "--prefix", "--tail=40", check=False).stdout)
    kubectl("delete", "rr", name, "--cascade=foreground", "--wait=false", "--ignore-not-found")
    # An engine that is still starting would use up its grace period, and no request is left to drain.
    kubectl("delete", "pods", selector, "--grace-period=1", "--wait=false")
    kubectl("wait", "--for=delete", f"rr/{name}", "--timeout=180s")


def generate(fleet, samples=8, tokens=8):
    """Returns trajectories. Each is a prompt of its own, so that they spread over the replicas."""
    groups = fleet.generate([PROMPT] * samples, max_tokens=tokens, ignore_eos=True, timeout=300)
    return [trajectory for (trajectory,) in groups]


def assert_serves(fleet, version, model):
    """Checks that new samples carry this version, and have the logprobs of this model, or of this seed's."""
    assert_sampled_by(generate(fleet), version, model)


def assert_sampled_by(trajectories, version, model):
    for trajectory in trajectories:
        assert set(trajectory.versions) == {None, version}
        assert logprob_error(trajectory, {version: model}) < TOLERANCE
