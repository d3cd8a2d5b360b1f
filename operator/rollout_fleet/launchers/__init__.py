"""How each kind of engine is started. A launcher turns a fleet's spec into a command, and runs nothing.

The commands know nothing of Kubernetes, so they serve for a container and for a plain process alike.
"""
