import pytest

from rollout_fleet.gateway.continuation import generation


@pytest.fixture
def lose_after(monkeypatch):
    """The gateway reads one event at a time, and finds that the stream ends after each count of them."""
    counts, seen = [], [0]

    async def read_one_event(content):
        if counts and seen[0] == counts[0]:
            del counts[0]
            return b""
        seen[0] += 1
        return await content.readuntil(b"\n\n")

    def arm(*new_counts):
        counts[:], seen[0] = new_counts, 0
        return counts

    monkeypatch.setattr(generation, "read_events", read_one_event)
    return arm
