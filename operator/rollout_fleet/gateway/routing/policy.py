"""Chooses a replica for a request: one with a free slot, and for a session the one that has its cache."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

from rollout_fleet.gateway.routing.pool import Endpoint
from rollout_fleet.runtime import randomness

_MAX_SESSIONS = 65_536
"""How many are remembered. An older one most likely goes where it went before, all the same."""
_LOAD_MARGIN = 0.25
"""A new session goes to no replica that is this much fuller than the emptiest."""


def session_key(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(errors="replace"), digest_size=7).digest())


class Router:
    def __init__(self) -> None:
        self._homes: OrderedDict[int, Endpoint] = OrderedDict()

    def choose(self, endpoints: Sequence[Endpoint], session: int | None) -> Endpoint | None:
        """None if every one has all the requests that it can use. One that is mid-swap comes last."""
        best = (
            [endpoint for endpoint in endpoints if endpoint.has_free_slot and not endpoint.is_swapping]
            or [endpoint for endpoint in endpoints if endpoint.has_free_slot]
            or [endpoint for endpoint in endpoints if endpoint.has_room]
        )
        if not best:
            return None
        lowest = min(endpoint.load for endpoint in best)
        if session is None:
            return randomness.source().choice([endpoint for endpoint in best if endpoint.load == lowest])
        home = self._homes.pop(session, None)
        # A session waits out a swap at home, where it has a slot waiting for it.
        if home is None or not (home in best or (home.has_free_slot and home in endpoints)):
            # Every gateway ranks the replicas alike for a session, so they agree without talking.
            near = (endpoint for endpoint in best if endpoint.load < lowest + _LOAD_MARGIN)
            home = max(near, key=lambda endpoint: hash((session, endpoint.key)))
        self._homes[session] = home
        if len(self._homes) > _MAX_SESSIONS:
            self._homes.popitem(last=False)
        return home
