"""A fleet of the tiny Llama."""

import os

from rollout_fleet.controller.specs.merge import merge
from tests.support.kubectl import fleet_manifest

AS_THE_WRITER = {"securityContext": {"runAsUser": os.getuid(), "runAsNonRoot": os.getuid() != 0}}
"""Only its owner can read a file that safetensors saved, so the manual has the pods run as that user."""


def tiny_fleet_manifest(name, model, **spec):
    engine = {
        "device": "cpu",
        "dtype": "float32",
        "maxNumSeqs": 32,
        "extraArgs": ["--kv-cache-memory-bytes=64M"],
    }
    store = {"uri": "file:///weights", "claimName": "weights"}
    spec["podTemplate"] = merge({"spec": AS_THE_WRITER}, spec.get("podTemplate", {}))
    return fleet_manifest(name, model=str(model), engine=engine, weightStore=store, **spec)
