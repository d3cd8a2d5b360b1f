"""The same weights, given to one engine through the agent and by vLLM's own reload."""

import asyncio
from functools import partial

from rollout_fleet.api.rollout_replica import SyncDefaults
from tests.benchmarks.support import checkpoints
from tests.benchmarks.support.size import sized
from tests.benchmarks.support.streams import PROMPT, Streams

GAP_REPEATS = sized(3, tiny=1)
DEFAULT_POLICY = SyncDefaults().in_flight_policy
RUNNING_REQUESTS = 8
TOKENS_BEFORE_SWAP = 16


class Comparison:
    """Gives one engine each checkpoint twice: through the agent, and then by vLLM's own reload."""

    def __init__(self, rig, replica, fleet, stock, states):
        self._rig, self._replica, self._fleet, self._stock = rig, replica, fleet, stock
        self._steps = enumerate(checkpoints.back_and_forth(states))

    async def when_idle(self, samples):
        number, state = next(self._steps)
        with samples.timing("landing_seconds"):
            swap = await self._rig.publish(self._replica, state, number, "Keep")
            with samples.timing("first_token_seconds"):
                await self._fleet.generate(PROMPT, max_tokens=1)
        engine_parts = (swap.pause_seconds, swap.step_seconds["check"], samples["first_token_seconds"][-1])
        samples["landing_floor_seconds"].append(sum(engine_parts))
        samples["pause_seconds"].append(swap.pause_seconds)
        for step, seconds in swap.step_seconds.items():
            samples[f"{step}_step_seconds"].append(seconds)

        with samples.timing("stock_landing_seconds"):
            self._stock.save(state)
            samples["stock_pause_seconds"].append((await self._stock.reload()).pause)
            await self._fleet.generate(PROMPT, max_tokens=1)
        return swap.method

    async def under_load(self, samples):
        async def swap():
            record = await self._swap_in_place(update)
            samples["pause_seconds_under_load"].append(record.pause_seconds)
            samples["standstill_seconds_under_load"].append(
                record.pause_seconds - record.step_seconds["pause"]
            )

        async def stock_reload():
            seconds = await self._stock.reload(recompute=True)
            samples["stock_pause_seconds_under_load"].append(seconds.pause)
            samples["stock_standstill_seconds_under_load"].append(seconds.standstill)

        update, state = await self._stage_next(DEFAULT_POLICY)
        self._stock.save(state)
        samples["gap_seconds_under_load"].append(await self._gap_under_load(swap))
        samples["stock_gap_seconds_under_load"].append(await self._gap_under_load(stock_reload))

    async def bounds_under_load(self, samples):
        """Measures what the default policy costs with no weights at all, and what Keep costs in its place."""
        gap = await self._gap_under_load(self._stock.recompute)
        samples["gap_seconds_recomputing_alone_under_load"].append(gap)
        update, _ = await self._stage_next("Keep")
        gap = await self._gap_under_load(partial(self._swap_in_place, update))
        samples["gap_seconds_keep_under_load"].append(gap)

    async def gaps_by_policy(self, samples):
        async def gap_across(action):
            return await Streams(self._rig, clients=1, max_tokens=40).longest_gap(action)

        for policy in ("Keep", "Recompute", "Drain", "Abort") * GAP_REPEATS:
            number, state = next(self._steps)
            sync = partial(self._rig.publish, self._replica, state, number, policy)
            samples[f"gap_seconds_{policy.lower()}"].append(await gap_across(sync))
        samples["gap_seconds_with_no_swap"].append(await gap_across(partial(asyncio.sleep, 1)))

    async def _stage_next(self, policy):
        number, state = next(self._steps)
        update = await self._rig.write(state, number, policy)
        await self._replica.offer(update)
        return update, state

    async def _swap_in_place(self, update):
        status = await self._replica.swap(update)
        assert (status.serving, status.last_swap.method) == (update.version, "InPlace")
        return status.last_swap

    async def _gap_under_load(self, action):
        return await Streams(self._rig, RUNNING_REQUESTS, max_tokens=1000).longest_gap(
            action, TOKENS_BEFORE_SWAP
        )
