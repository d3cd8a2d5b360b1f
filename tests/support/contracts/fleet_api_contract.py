"""What the client relies on in a `FleetApi`, with an operator at work behind it.

A test module subclasses `FleetApiContract` and provides the fixture `backend`. That is a `Backend` whose
fleet is named `policy`, has one replica on the toy model, and is ready.
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

import pytest

from rollout_fleet import FleetError, WeightVersion
from rollout_fleet.api.weight_sync import SyncSource
from rollout_fleet.client.connection import states
from rollout_fleet.client.connection.fleet_api import FleetApi
from rollout_fleet.client.errors import SyncDeleted
from rollout_fleet.client.publish.options import build_sync_spec
from tests.support.models.toy_weights import save_toy

PATIENCE = 60
NOTE = "rolloutfleet.dev/note"


@dataclass
class Backend:
    """A `FleetApi`, and what happens behind its client's back."""

    api: FleetApi
    store: Path
    token: str
    api_key: str
    hold_loads: Callable[[], object]
    """Keeps the engine from finishing a swap, so that a sync stays open."""
    release_loads: Callable[[], object]
    delete_sync: Callable[[str], object]
    delete_fleet: Callable[[], object]

    def save(self, seed):
        return SyncSource(uri=f"file://{save_toy(self.store / f'seed-{seed}', seed)}")

    async def post(self, version, source):
        spec = build_sync_spec(self.api.name, WeightVersion(*version), source, {})
        return await self.api.post_sync(await self.api.read(), spec)

    async def ending(self, name):
        """Returns the phase in which a sync ends, and why."""
        async with asyncio.timeout(PATIENCE):
            status = (await self.api.finished_sync(name)).status
        return status.phase, status.condition("Finished").reason


SERVED = ("Complete", "Served")


class FleetApiContract:
    async def test_it_shows_the_fleet_and_its_keys_until_the_fleet_is_deleted(self, backend):
        api = backend.api
        fleet = await api.read()
        assert (fleet.metadata.name, fleet.metadata.namespace) == (api.name, api.namespace)
        assert [each.metadata.uid for each in await api.list_fleets()] == [fleet.metadata.uid]
        assert (await api.token(), await api.api_key()) == (backend.token, backend.api_key)

        async with asyncio.timeout(PATIENCE), aclosing(api.watch()) as changes:
            assert (await anext(changes)).metadata.uid == fleet.metadata.uid
            await api.annotate({NOTE: "seen"})
            while NOTE not in (await anext(changes)).metadata.annotations:
                pass
            backend.delete_fleet()
            async for _ in changes:
                pass

        assert await api.find() is None
        for call in (api.read, lambda: api.until(bool, PATIENCE), lambda: api.patch_spec(replicas=2)):
            with pytest.raises(FleetError, match="policy"):
                await call()

    async def test_the_status_follows_a_change_of_the_spec(self, backend):
        api = backend.api
        generation = (await api.read()).metadata.generation

        patched = await api.patch_spec(state="Paused", pausedUntil="2999-01-01T00:00:00Z")
        assert (patched.metadata.generation, patched.spec.paused_until.year) == (generation + 1, 2999)
        await api.until(lambda fleet: fleet.status.state == "Paused", PATIENCE)
        with pytest.raises(TimeoutError, match=r"Fleet policy was not done after 0\.1 s"):
            await api.until(lambda fleet: fleet.status.state == "Serving", 0.1)

        await states.resume(api, timeout=PATIENCE)
        fleet = await api.read()
        assert (fleet.status.state, fleet.spec.paused_until) == ("Serving", None)

    async def test_annotations_can_be_swapped_atomically_so_no_two_claims_get_one_epoch(self, backend):
        async def reserve(lowest):
            return lowest + 10

        api = backend.api
        stale = await api.read()
        assert await api.annotate({NOTE: "first"})
        assert not await api.annotate({NOTE: "second"}, if_still=stale)
        assert (await api.read()).metadata.annotations[NOTE] == "first"

        assert sorted(await asyncio.gather(*(api.claim_epoch() for _ in range(4)))) == [1, 2, 3, 4]
        assert await api.claim_epoch(reserve, annotate=lambda fleet, epoch: {NOTE: None}) == 15
        fleet = await api.read()
        assert (fleet.epoch, NOTE in fleet.metadata.annotations) == (15, False)

    async def test_a_sync_becomes_the_target_unless_it_is_out_of_order_or_broken(self, backend):
        api, first, second = backend.api, backend.save(1), backend.save(2)
        await api.claim_epoch()
        assert await backend.ending(await backend.post((1, 5), first)) == SERVED
        assert (await api.read()).status.target == WeightVersion(1, 5)

        broken = backend.save(3)
        (backend.store / "seed-3/model.safetensors").write_bytes(b"\xff" * 64)
        assert await backend.ending(await backend.post((1, 6), broken)) == ("Failed", "BadWeights")
        assert await backend.ending(await backend.post((1, 4), second)) == ("Failed", "Stale")
        assert await backend.ending(await backend.post((1, 5), second)) == ("Failed", "Conflict")
        await api.claim_epoch()
        assert await backend.ending(await backend.post((1, 7), second)) == ("Failed", "Fenced")

        assert [sync.spec.version for sync in await api.syncs()] == [4, 5, 5, 6, 7]
        target = (await api.read_targets()).target
        assert (target.version, target.uri) == (WeightVersion(1, 5), first.uri)

    async def test_posting_again_joins_an_open_sync_but_not_a_finished_one(self, backend):
        source = backend.save(1)
        backend.hold_loads()
        name = await backend.post((0, 1), source)
        assert await backend.post((0, 1), source) == name
        backend.release_loads()
        assert await backend.ending(name) == SERVED

        repeat = await backend.post((0, 1), source)
        assert repeat != name
        assert await backend.ending(repeat) == SERVED

    async def test_waiting_for_a_sync_that_is_deleted_raises(self, backend):
        backend.hold_loads()
        name = await backend.post((0, 1), backend.save(1))
        waiting = asyncio.create_task(backend.ending(name))
        await asyncio.sleep(0.1)
        backend.delete_sync(name)

        with pytest.raises(SyncDeleted, match=name):
            await waiting
        backend.release_loads()
