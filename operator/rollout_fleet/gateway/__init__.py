"""The fleet's one address. It holds no state and needs nothing from Kubernetes but DNS."""
