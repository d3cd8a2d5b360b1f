"""`Fleet`, `Run` and `Publication`: the async client, for code that does not await. Safe across threads."""

import functools
import os
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, Unpack

from rollout_fleet.client.errors import FleetError
from rollout_fleet.client.exiting import open_fleets
from rollout_fleet.client.fleet import AsyncFleet
from rollout_fleet.client.loop_thread import run_blocking
from rollout_fleet.client.publish.publication import AsyncPublication
from rollout_fleet.client.publish.syncing import SyncOptions
from rollout_fleet.client.rollouts.in_flight import RolloutStats
from rollout_fleet.client.rollouts.stream import AsyncRollouts
from rollout_fleet.client.runs.run import AsyncRun, PublishOptions
from rollout_fleet.client.trainer.adapter_source import Adapter
from rollout_fleet.client.trainer.weights_source import Source, Weights
from rollout_fleet.protocol.probe import Probe
from rollout_fleet.trajectories.trajectory import Group

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate[Any, P], T]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(method(self._inner, *args, **kwargs))

    return call


def _on_loop(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    """For a plain method whose object only the event loop may touch."""

    @functools.wraps(method)
    async def call(inner: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        own: Callable[P, T] = getattr(inner, method.__name__)  # a subclass may override it
        return own(*args, **kwargs)

    return _blocking(call)


def _constructor(make: Callable[P, Coroutine[Any, Any, AsyncFleet]]) -> "staticmethod[P, Fleet]":
    @functools.wraps(make)
    def call(*args: P.args, **kwargs: P.kwargs) -> "Fleet":
        return Fleet(run_blocking(make(*args, **kwargs)))

    return staticmethod(call)


class _OfOneProcess(Generic[T]):
    """Wraps an object of the async client, which a forked child inherits but must leave alone."""

    def __init__(self, inner: T) -> None:
        self._wrapped = inner
        self._process = os.getpid()

    @property
    def _is_inherited(self) -> bool:
        return self._process != os.getpid()

    @property
    def _inner(self) -> T:
        if self._is_inherited:
            raise FleetError(
                f"This {type(self).__name__} belongs to the parent process, so a forked child such as a "
                "DataLoader worker cannot use it."
            )
        return self._wrapped


class Publication(_OfOneProcess[AsyncPublication]):
    """One version on its way to the fleet."""

    def __init__(self, inner: AsyncPublication) -> None:
        super().__init__(inner)
        self.version = inner.version

    wait = _blocking(AsyncPublication.wait)


class Rollouts(_OfOneProcess[AsyncRollouts]):
    """Made by `Run.rollouts`. It starts when it is first read, or at once if it has a queue."""

    @property
    def stats(self) -> RolloutStats:
        return self._inner.stats

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        return next(self.batches(1))[0]

    def batches(self, size: int) -> Iterator[list[Group]]:
        """Lists of `size` groups. The last may be shorter."""
        # Unlike a generator, this can be read on after an error.
        return iter(lambda: run_blocking(self._inner._take(size)), [])

    state_dict = _on_loop(AsyncRollouts.state_dict)
    load_state_dict = _on_loop(AsyncRollouts.load_state_dict)
    wait = _blocking(AsyncRollouts.wait)

    def close(self) -> None:
        """Ends its requests. The state stays as it is, so their prompts are not lost."""
        if not self._is_inherited:
            run_blocking(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _streaming(
    method: Callable[Concatenate[Any, P], AsyncRollouts],
) -> Callable[Concatenate[Any, P], Rollouts]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Rollouts:
        return Rollouts(_on_loop(method)(self, *args, **kwargs))

    return call


class Run(_OfOneProcess[AsyncRun]):
    """Made by `Fleet.begin`."""

    def __init__(self, inner: AsyncRun) -> None:
        super().__init__(inner)
        self.epoch = inner.epoch

    rollouts = _streaming(AsyncRun.rollouts)

    def publish(
        self,
        model: Weights,
        version: int,
        *,
        keep: bool = False,
        probe: Probe | None = None,
        adapter: Adapter = False,
        **options: Unpack[SyncOptions],
    ) -> Publication:
        """Returns once the weights are copied. They are written and served in the background."""
        # On the caller's thread, so that the copy is ordered after the work on its CUDA stream.
        return Publication(
            self._inner._publish(model, PublishOptions(version, keep, probe, options, adapter))
        )

    direct_transfer = _on_loop(AsyncRun.direct_transfer)


class Fleet:
    """A connection to one fleet. Make one with `connect` or `ensure`."""

    def __init__(self, inner: AsyncFleet) -> None:
        self._connections = {os.getpid(): inner}
        """By process. A forked child gets its own when it first needs one, and leaves its parent's alone."""
        self._reconnect = inner._reconnect
        open_fleets.add(inner)

    @property
    def _inner(self) -> AsyncFleet:
        if os.getpid() not in self._connections:
            open_fleets.add(own := run_blocking(self._reconnect()))
            self._connections.setdefault(os.getpid(), own)
        return self._connections[os.getpid()]

    connect = _constructor(AsyncFleet.connect)
    ensure = _constructor(AsyncFleet.ensure)
    from_api = _constructor(AsyncFleet.from_api)
    generate = _blocking(AsyncFleet.generate)
    pause = _blocking(AsyncFleet.pause)
    resume = _blocking(AsyncFleet.resume)
    sleep = _blocking(AsyncFleet.sleep)
    wake = _blocking(AsyncFleet.wake)
    abort = _blocking(AsyncFleet.abort)
    reset_prefix_cache = _blocking(AsyncFleet.reset_prefix_cache)
    rollback = _blocking(AsyncFleet.rollback)
    pin = _blocking(AsyncFleet.pin)
    scale = _blocking(AsyncFleet.scale)
    status = _blocking(AsyncFleet.status)

    @property
    def url(self) -> str:
        """The gateway's address, for any OpenAI or vLLM client. It changes if the port gets forwarded."""
        return self._inner.url

    def begin(
        self,
        model: Weights,
        version: int = 0,
        *,
        collective: bool | None = None,
        keep: bool = False,
        probe: Probe | None = None,
        adapter: Adapter = False,
        **options: Unpack[SyncOptions],
    ) -> Run:
        """Claims a new epoch, which shuts out any earlier run, and returns once the fleet serves `model`."""
        source, order = Source(model, collective, adapter), PublishOptions(version, keep, probe, options)
        start = run_blocking(self._inner._await_start(order))
        return Run(run_blocking(self._inner._adopt(*start(source, order))))

    def close(self) -> None:
        """Waits until the last version is served, and raises any refusal that no other call has raised.

        The fleet itself goes on running.
        """
        self.__exit__(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if inner := self._connections.get(os.getpid()):
            open_fleets.discard(inner)
            run_blocking(inner.__aexit__(error_type))
