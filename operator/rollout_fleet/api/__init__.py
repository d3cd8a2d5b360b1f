"""The resources RolloutReplica and WeightSync as pydantic models, and the generator of their CRDs."""
