"""A fleet of the tiny Llama."""

from tests.support.kubectl import fleet_manifest


def tiny_fleet_manifest(name, model, **spec):
    engine = {
        "device": "cpu",
        "dtype": "float32",
        "maxNumSeqs": 32,
        "extraArgs": ["--kv-cache-memory-bytes=64M"],
    }
    store = {"uri": "file:///weights", "claimName": "weights"}
    return fleet_manifest(name, model=str(model), engine=engine, weightStore=store, **spec)
