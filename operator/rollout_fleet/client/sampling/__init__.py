"""Single samples: a prompt becomes tokens and a request, and vLLM's reply becomes a trajectory.

`Sampler` is the entry point. `Fleet.generate` uses it directly, and the rollout stream is built on it.
"""
