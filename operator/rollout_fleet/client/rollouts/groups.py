"""Makes one group: its episodes, their rewards, and the verdict on whether to keep it."""

import asyncio
import inspect
import logging
import math
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.errors import Paused
from rollout_fleet.client.rollouts.episode import Episode
from rollout_fleet.client.rollouts.source import Row
from rollout_fleet.client.rollouts.turnstile import Turnstile
from rollout_fleet.client.sampler import Sampler, new_session
from rollout_fleet.client.sampling import Sampling, check_sampling, checked_prompt
from rollout_fleet.protocol.demand import Demand
from rollout_fleet.trajectories.trajectory import Group, Prompt, Trajectory

log = logging.getLogger("rollout_fleet")

T = TypeVar("T")

Reward = Callable[[Trajectory], float | Awaitable[float]]
Keep = Callable[[Group], bool | Awaitable[bool]]
EpisodeFunction = Callable[[Episode], Awaitable[float | None]]

TIMEOUT = "timeout"
SAMPLE_SECONDS = 3600
_CALLBACK_THREADS = 32
_PAUSED_SECONDS = 0.25


@dataclass(frozen=True)
class Recipe:
    group_size: int
    sampling: Sampling
    reward: Reward | None
    keep: Keep | None
    episode: EpisodeFunction | None
    timeout: float | None

    def __post_init__(self) -> None:
        check_sampling(self.sampling, self.group_size)
        for name in ("reward", "keep", "episode"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function, not a {type(getattr(self, name)).__name__}.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be above 0, or None, but it is {self.timeout}.")


@dataclass(eq=False)
class _Clock:
    """A sample's time, which does not run while it waits for a slot, its version or the end of a pause."""

    lowest: int
    seconds: float = 0
    is_in_line: bool = False
    was_running: bool = False


class GroupMaker:
    def __init__(self, recipe: Recipe, sampler: Sampler, turnstile: Turnstile) -> None:
        self._recipe = recipe
        self._sampler = sampler
        self._turnstile = turnstile
        self._threads = ThreadPoolExecutor(_CALLBACK_THREADS, "rollout-fleet-reward")
        self._clocks: dict[_Clock, asyncio.Timeout] = {}
        self.under_way = 0
        """Samples that have begun and have no reward yet."""

    async def make(
        self, row: Row, lowest: WeightVersion, on_change: Callable[[], None]
    ) -> tuple[Group, bool]:
        """Returns whether to keep it. `on_change` is called once it has started, and as each sample ends."""
        row = replace(row, prompt=checked_prompt(row.prompt, row.index))
        sampling, headers = self._recipe.sampling.copy(), new_session() | Demand(lowest).headers()
        if arguments := row.metadata.get("chat_template_kwargs"):
            sampling["chat_template_kwargs"] = {**sampling.get("chat_template_kwargs", {}), **arguments}
        encoded = await self._sampler.encode(row.prompt, sampling)
        try:
            async with asyncio.TaskGroup() as tasks:
                samples = [
                    tasks.create_task(self._sample(row, encoded, sample, sampling, headers, lowest.version))
                    for sample in range(self._recipe.group_size)
                ]
                self.under_way += len(samples)
                for task in samples:
                    task.add_done_callback(partial(self._note_done, on_change))
                asyncio.get_running_loop().call_soon(on_change)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        trajectories = [sample.result() for sample in samples]
        group = Group(
            prompt=row.prompt, trajectories=trajectories, index=row.index, metadata=dict(row.metadata)
        )
        return group, self._recipe.keep is None or bool(await self._call(self._recipe.keep, group))

    def age(self, seconds: float, served: int | None) -> None:
        """Ends the samples whose time is up. `served` is None while the fleet makes no tokens."""
        for clock, deadline in list(self._clocks.items()):
            is_running = served is not None and clock.lowest <= served and not clock.is_in_line
            clock.seconds += seconds * (is_running and clock.was_running)
            clock.was_running = is_running
            if self._recipe.timeout and clock.seconds >= self._recipe.timeout:
                del self._clocks[clock]
                deadline.reschedule(0)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _note_done(self, on_change: Callable[[], None], _: object) -> None:
        self.under_way -= 1
        on_change()

    async def _sample(
        self, row: Row, encoded: Prompt, sample: int, sampling: Sampling, headers: dict[str, str], lowest: int
    ) -> Trajectory:
        recipe, clock = self._recipe, _Clock(lowest)

        async def take_turn(prompt: Prompt, turn: int, sampling: Sampling) -> Trajectory:
            if (seed := sampling.get("seed")) is not None:
                sampling = sampling | {"seed": hash((seed, row.index, sample, turn))}
            clock.is_in_line = True
            async with self._turnstile.turn():
                clock.is_in_line = False
                return await _unpaused(partial(self._sampler.sample, prompt, 0, sampling, headers))

        episode, reward = Episode(row.prompt, encoded, row.metadata, sampling, self._sampler, take_turn), None
        try:
            async with asyncio.timeout(None) as deadline:
                self._clocks[clock] = deadline
                try:
                    reward = await _play(recipe.episode, episode)
                finally:
                    self._clocks.pop(clock, None)
        except TimeoutError:
            if not deadline.expired():
                raise
            log.warning(
                "A sample of prompt %d did not finish in %g s, and ends there.", row.index, recipe.timeout
            )
        trajectory = episode._trajectory(TIMEOUT if deadline.expired() else None)
        trajectory = replace(trajectory, reward=None if reward is None else _as_reward(reward))
        if recipe.reward:
            trajectory = replace(trajectory, reward=_as_reward(await self._call(recipe.reward, trajectory)))
        return trajectory

    async def _call(self, function: Callable[[T], Any], argument: T) -> Any:
        """A plain function runs on a thread, so that it holds up no request."""
        if inspect.iscoroutinefunction(function):
            return await _guarded_async(function(argument))
        result = await asyncio.get_running_loop().run_in_executor(self._threads, _guarded, function, argument)
        return await _guarded_async(result) if inspect.isawaitable(result) else result


async def _play(function: EpisodeFunction | None, episode: Episode) -> float | None:
    if function is None:
        await episode.generate()
        return None
    playing = function(episode)
    if not inspect.isawaitable(playing):
        raise TypeError("episode must be an async function.")
    return await _guarded_async(playing)


async def _unpaused(request: Callable[[], Awaitable[T]]) -> T:
    while True:
        try:
            return await request()
        except Paused:
            await asyncio.sleep(_PAUSED_SECONDS)


async def _guarded_async(call: Awaitable[T]) -> T:
    """A cancellation that is not this task's own would otherwise drop the group unseen."""
    try:
        return await call
    except (asyncio.CancelledError, SystemExit) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"A reward, keep or episode function raised {error!r}.") from error


def _guarded(function: Callable[[T], Any], argument: T) -> Any:
    """Code that a reward runs may well call exit(), which would end the event loop's thread."""
    try:
        return function(argument)
    except (SystemExit, StopIteration) as error:
        raise RuntimeError(f"{getattr(function, '__name__', function)} raised {error!r}.") from error


def _as_reward(value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise ValueError(f"A reward must be a finite number, but it is {value!r:.80}.")
    return float(value)
