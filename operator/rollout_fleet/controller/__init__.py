"""The operator. One worker for each fleet observes it, plans in pure functions, and then acts.

`reconciler.py` is the place to start reading. It reaches the outside only through the protocols in
`backend.py`, which `kubernetes/` implements, and through the connections in `agents/`.
"""
