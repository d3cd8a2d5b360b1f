"""ASGI middleware for vLLM's API server. The flag `--middleware` is the one way to run code in that process.

Several of these reach into vLLM's private parts. If a later vLLM moves one, they raise and do not fall back.
"""
