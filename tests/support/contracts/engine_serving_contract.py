"""The part of the contract of `Engine` that shows only through an agent, a gateway and a client."""

import asyncio
import itertools

import pytest

from rollout_fleet import Unavailable, WeightVersion
from rollout_fleet.api.rollout_replica import FleetState, PausePolicy
from tests.support.generating import ENDLESS, PROMPT, chunks_of, sample, start_generating
from tests.support.waiting import soon


class ServingContract:
    async def test_a_swap_changes_the_tokens_and_their_label(self, rig, replica, fleet, save_weights):
        before = await sample(fleet, temperature=0)
        await replica.swap(save_weights(1))
        after = await sample(fleet, temperature=0)

        assert set(before.versions) == {None, WeightVersion(0, 0)}
        assert set(after.versions) == {None, WeightVersion(1, 1)}
        assert after.sampled_ids != before.sampled_ids

    async def test_a_repeated_prompt_is_cached_until_the_cache_is_reset(self, fleet):
        cached = [(await sample(fleet)).metadata["cached_tokens"] for _ in range(2)]
        await fleet.reset_prefix_cache()
        cached.append((await sample(fleet)).metadata["cached_tokens"])

        assert cached == [0, 96, 0]

    async def test_a_reset_holds_even_while_a_request_pins_the_blocks(self, replica, fleet):
        running = await start_generating(fleet, replica)
        assert not await (await replica.engine()).reset_cache(recompute_running=False)
        await fleet.reset_prefix_cache()

        assert (await sample(fleet)).metadata["cached_tokens"] == 0
        assert not running.done()
        running.cancel()

    async def test_callers_with_their_own_salts_share_no_cache(self, fleet):
        salts = ["a/b@c", "other", "a/b@c"]
        trajectories = [await sample(fleet, extra_body={"cache_salt": salt}) for salt in salts]

        assert [trajectory.metadata["cached_tokens"] for trajectory in trajectories] == [0, 0, 96]

    async def test_abort_ends_running_requests_and_serves_new_ones(self, replica, fleet):
        running = await start_generating(fleet, replica, group_size=3)
        await fleet.abort()

        assert {trajectory.finish_reason for trajectory in await running} == {"abort"}
        assert (await sample(fleet)).finish_reason == "length"

    async def test_pausing_aborts_running_requests_and_refuses_new_ones(self, replica, fleet):
        running = await start_generating(fleet, replica)
        await replica.direct(state=FleetState.PAUSED)
        (aborted,) = await running

        assert aborted.finish_reason == "abort"
        assert 0 < len(aborted.sampled_ids) < ENDLESS["max_tokens"]
        with pytest.raises(Unavailable, match="paused"):
            await sample(fleet)

        await replica.direct(state=FleetState.SERVING)
        assert (await sample(fleet)).finish_reason == "length"

    async def test_pausing_with_drain_lets_running_requests_finish(self, replica, fleet):
        running = await start_generating(fleet, replica, max_tokens=200)
        await replica.direct(state=FleetState.PAUSED, pause_policy=PausePolicy.DRAIN)
        with pytest.raises(Unavailable, match="paused"):
            await sample(fleet)
        await replica.until(lambda agent_status: agent_status.state is FleetState.PAUSED)

        assert len((await running)[0].sampled_ids) == 200

    async def test_pausing_with_keep_freezes_requests_through_a_sync(self, replica, fleet, save_weights):
        update, engine = save_weights(1), await replica.engine()
        running = await start_generating(fleet, replica, max_tokens=200)
        await replica.direct(state=FleetState.PAUSED, pause_policy=PausePolicy.KEEP)
        await replica.until(lambda agent_status: agent_status.state is FleetState.PAUSED)
        waiting = asyncio.create_task(sample(fleet))
        await replica.swap(update)  # whose check of the logits takes a step or two
        await asyncio.sleep(0.1)
        frozen_at = (await engine.stats()).tokens_generated
        await asyncio.sleep(0.2)

        assert (await engine.stats()).tokens_generated == frozen_at
        assert not (running.done() or waiting.done())
        await replica.direct(state=FleetState.SERVING)
        assert set((await running)[0].versions) == {None, WeightVersion(0, 0), update.version}
        assert set((await waiting).versions) == {None, update.version}

    async def test_a_completion_with_no_cap_stops_at_16_tokens_unless_the_client_sends_it(self, rig, fleet):
        body = {"prompt": PROMPT, "max_tokens": None, "ignore_eos": True}
        async with rig.session.post(rig.gateway.url + "/v1/completions", json=body) as response:
            assert (await response.json())["usage"]["completion_tokens"] == 16
        prompt = [5] * (await fleet._sampler.room_after([]) - 20)

        assert len((await sample(fleet, prompt, max_tokens=None)).sampled_ids) == 20

    async def test_every_chunk_of_a_stream_is_labelled(self, rig, fleet):
        body = {"prompt": PROMPT, "max_tokens": 20, "ignore_eos": True, "stream": True}
        async with rig.session.post(rig.gateway.url + "/v1/completions", json=body) as response:
            choices = [chunk["choices"][0] for chunk in chunks_of(await response.text())]
        ends = itertools.accumulate(len(choice["token_ids"]) for choice in choices)

        assert len(choices) > 1
        assert [choice["weight_versions"] for choice in choices] == [
            [{"version": "0", "epoch": 0, "start": 0, "end": end}] for end in ends
        ]

    async def test_a_caller_that_leaves_frees_its_slot(self, replica, fleet):
        engine = await replica.engine()
        (await start_generating(fleet, replica)).cancel()

        await soon(lambda: engine.reset_cache(recompute_running=False), 2)
