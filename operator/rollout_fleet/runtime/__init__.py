"""The plumbing that all long-running parts share: time, threads, the network, logs, start-up and shutdown.

This is the only package that touches the system's clock, threads, randomness and sockets. `world` replaces
all four at once. The plugin imports `logs` and `redaction` inside vLLM, so those two load no third party.
"""
