"""Random choices, names and secrets. They come from the operating system, unless a test gives a seed."""

import random
from contextvars import ContextVar

_SYSTEM = random.SystemRandom()
current: ContextVar[random.Random] = ContextVar("randomness", default=_SYSTEM)


def source() -> random.Random:
    return current.get()


def token_hex(size: int) -> str:
    """Returns `size` random bytes in hexadecimal, for a secret or for a name that nobody else will choose."""
    return source().randbytes(size).hex()
