"""The bridge, which acts in the control plane for trainers that speak only to a gateway.

Such a trainer calls vLLM's control routes. The gateway has no rights in Kubernetes, so it passes each call on
to the bridge, which writes the resources that the Python client would write.
"""
