"""The sidecar: the only way to the engine."""
