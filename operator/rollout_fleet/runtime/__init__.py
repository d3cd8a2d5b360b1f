"""What every long-running part needs and none is about: time, threads, the network, logs, a process's life.

This is the only package that touches the system's clock, threads, randomness and sockets. `world` replaces
all four at once. The plugin imports `logs` and `redaction` inside vLLM, so those two load no third party.
"""
