"""The two resources, as pydantic models from which the CRDs are generated."""
