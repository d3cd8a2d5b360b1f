"""Makes one group: its episodes, their rewards, and the verdict on whether to keep it."""

import asyncio
import contextlib
import copy
import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.rollouts.episode import Episode
from rollout_fleet.client.rollouts.source import Row
from rollout_fleet.client.rollouts.threads import DaemonThreads
from rollout_fleet.client.sampling.chats import apply_row
from rollout_fleet.client.sampling.limiter import ConcurrencyLimiter
from rollout_fleet.client.sampling.parameters import Sampling, check_sampling, checked_prompt, seeded
from rollout_fleet.client.sampling.sampler import Sampler, new_session
from rollout_fleet.protocol.version_constraint import VersionConstraint
from rollout_fleet.trajectories.trajectory import Group, Prompt, Trajectory

T = TypeVar("T")

Reward = Callable[[Trajectory], float | Awaitable[float]]
GroupFilter = Callable[[Group], bool | Awaitable[bool]]
EpisodeFunction = Callable[[Episode], Awaitable[float | None]]
OnError = Literal["raise", "skip"]

SAMPLE_SECONDS = 3600
_CALLBACK_THREADS = 32


class SampleTimeout(TimeoutError):
    """A sample, its reward or its group's `keep` passed the stream's `timeout`."""


@dataclass(frozen=True)
class GroupSpec:
    group_size: int
    sampling: Sampling
    reward: Reward | None
    keep: GroupFilter | None
    episode: EpisodeFunction | None
    timeout: float | None
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        check_sampling(self.sampling, self.group_size)
        for name in ("reward", "keep", "episode"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(f"{name} must be a function, not a {type(getattr(self, name)).__name__}.")
        if self.timeout is not None and not self.timeout > 0:
            raise ValueError(f"timeout must be above 0, or None, but it is {self.timeout}.")
        if self.on_error not in get_args(OnError):
            raise ValueError(f"on_error must be 'raise' or 'skip', but it is {self.on_error!r:.80}.")


@dataclass(eq=False)
class _Clock:
    """A sample's time, which does not run while it waits for a slot, its version or the end of a pause."""

    lowest: int
    seconds: float = 0
    is_in_line: bool = False
    was_running: bool = False


class GroupMaker:
    def __init__(self, recipe: GroupSpec, sampler: Sampler, limiter: ConcurrencyLimiter) -> None:
        self._recipe = recipe
        self._sampler = sampler
        self._limiter = limiter
        self._threads = DaemonThreads("rollout-fleet-reward")
        self._thread_turns = asyncio.Semaphore(_CALLBACK_THREADS)
        self._clocks: dict[_Clock, asyncio.Timeout] = {}
        self.under_way = 0
        """Samples that have begun and have no reward yet."""

    async def make(
        self, row: Row, lowest: WeightVersion, on_change: Callable[[], None]
    ) -> tuple[Group, bool]:
        """Returns whether to keep it. `on_change` is called once it has started, and as each sample ends."""
        row = replace(row, prompt=checked_prompt(row.prompt, row.index))
        headers = new_session() | VersionConstraint(lowest).headers()
        prompt, sampling = await apply_row(row.prompt, row.metadata, self._recipe.sampling)
        encoded = await self._sampler.encode(prompt, sampling)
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
            prompt=row.prompt,
            trajectories=trajectories,
            index=row.index,
            metadata=_unshared(dict(row.metadata)),
        )
        keep = self._recipe.keep
        return group, keep is None or bool(await self._call("The keep function", keep, group, spent=0))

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
        self._threads.close()

    def _note_done(self, on_change: Callable[[], None], _: object) -> None:
        self.under_way -= 1
        on_change()

    async def _sample(
        self, row: Row, encoded: Prompt, sample: int, sampling: Sampling, headers: dict[str, str], lowest: int
    ) -> Trajectory:
        recipe, clock = self._recipe, _Clock(lowest)

        async def take_turn(prompt: Prompt, turn: int, sampling: Sampling) -> Trajectory:
            clock.is_in_line = True
            async with self._limiter.turn():
                clock.is_in_line = False
                return await self._sampler.sample_to_end(
                    prompt, seeded(sampling, row.index, sample, turn), headers
                )

        prompt, metadata = _unshared(row.prompt), _unshared(dict(row.metadata))
        episode = Episode(prompt, encoded, metadata, sampling, self._sampler, take_turn)
        async with self._deadline("A sample", None) as deadline:
            self._clocks[clock] = deadline
            try:
                reward = await _play(recipe.episode, episode)
            finally:
                self._clocks.pop(clock, None)
        trajectory = replace(episode._trajectory(), reward=None if reward is None else _as_reward(reward))
        if not recipe.reward:
            return trajectory
        if trajectory.reward is not None:
            trajectory.metadata["episode_reward"] = trajectory.reward
        reward = await self._call("A sample's reward", recipe.reward, trajectory, spent=clock.seconds)
        return replace(trajectory, reward=_as_reward(reward))

    async def _call(self, what: str, function: Callable[[T], Any], argument: T, spent: float) -> Any:
        """Calls a reward or keep function, with what is left of the timeout after `spent` seconds.

        A plain function runs on a thread, so that it holds up no request. Its wait for one does not count,
        or rewards that hang would cost the groups behind them too.
        """
        seconds = self._recipe.timeout and self._recipe.timeout - spent
        if inspect.iscoroutinefunction(function):
            async with self._deadline(what, seconds):
                return await _guarded(function(argument))
        async with contextlib.AsyncExitStack() as turn:
            await turn.enter_async_context(self._thread_turns)
            async with self._deadline(what, seconds):
                result = await self._threads.run(partial(function, argument), interrupt_after=seconds)
                await turn.aclose()
                return await _guarded(result) if inspect.isawaitable(result) else result

    @contextlib.asynccontextmanager
    async def _deadline(self, what: str, seconds: float | None) -> AsyncIterator[asyncio.Timeout]:
        """Raises `SampleTimeout` when the time is up, even if the block catches its cancellation."""
        try:
            async with asyncio.timeout(seconds) as deadline:
                yield deadline
        except TimeoutError:
            if not deadline.expired():
                raise
        if deadline.expired():
            raise SampleTimeout(
                f"{what} did not finish within the timeout of {self._recipe.timeout:g} s. Raise timeout, or "
                "give on_error='skip' to go on without such groups."
            )


async def _play(function: EpisodeFunction | None, episode: Episode) -> float | None:
    if function is None:
        await episode.generate()
        return None
    playing = function(episode)
    if not inspect.isawaitable(playing):
        raise TypeError("episode must be an async function.")
    return await _guarded(playing)


async def _guarded(call: Awaitable[T]) -> T:
    """A cancellation that is not this task's own would otherwise drop the group unseen."""
    try:
        return await call
    except (asyncio.CancelledError, SystemExit) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise RuntimeError(f"A reward, keep or episode function raised {error!r}.") from error


def _unshared(value: T) -> T:
    """Returns a copy of nested dicts, lists, sets and arrays. Other objects, like a client, are shared."""
    if isinstance(value, dict):
        copied = copy.copy(value)
        copied.update({name: _unshared(each) for name, each in value.items()})
        return copied
    if type(value) in (list, tuple):
        return type(value)(map(_unshared, value))  # type: ignore[call-arg, call-overload]
    return copy.copy(value) if isinstance(value, set | np.ndarray) else value


def _as_reward(value: Any) -> float:
    if isinstance(value, str | bytes) or not hasattr(value, "__float__") or not math.isfinite(float(value)):
        raise ValueError(f"A reward must be a finite number, but it is {value!r:.80}.")
    return float(value)
