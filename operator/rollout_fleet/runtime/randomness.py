"""Random choices, names and secrets. They come from the operating system, unless the world has a seed."""

import random
from contextvars import ContextVar

# Not the `random` module's own generator: a trainer may have seeded that, alike on every rank.
_SYSTEM = random.SystemRandom()

current: ContextVar[random.Random] = ContextVar("randomness", default=_SYSTEM)


def source() -> random.Random:
    """Returns the generator to draw from."""
    return current.get()


def token_hex(size: int) -> str:
    """Returns `size` random bytes in hexadecimal, for a secret or for a name that nobody else will choose."""
    return source().randbytes(size).hex()
