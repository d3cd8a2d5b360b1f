"""Pure functions that build the manifests of a fleet's Kubernetes objects from its spec."""
