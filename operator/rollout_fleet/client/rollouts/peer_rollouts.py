"""One stream for the ranks that train on the same batch, as those of a tensor-parallel group do."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from typing import Any, TypeVar

from rollout_fleet.api.version import WeightVersion
from rollout_fleet.client.rollouts.in_flight import RolloutStats
from rollout_fleet.client.rollouts.stream import AsyncRollouts
from rollout_fleet.queue.storage import values
from rollout_fleet.trajectories.trajectory import Group, Trajectory
from rollout_fleet.weights.store.process_group import ProcessGroup

T = TypeVar("T")


class PeerRollouts(AsyncRollouts):
    """The first of the peers samples, and hands each batch or error to the others as they all read.

    The same prompts would not be enough: samples differ from request to request, and finish in any order.
    """

    def __init__(self, peers: ProcessGroup, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._peers = peers
        self._reading = asyncio.Lock()
        self._handing: asyncio.Future[list[Group]] | None = None
        """Outlasts a read that is cancelled, since the other ranks go on with theirs."""
        self._shared: dict[str, Any] | None = None
        """On the other ranks, the first one's state and counts as of the last batch."""

    @property
    def stats(self) -> RolloutStats:
        return RolloutStats(**self._shared["stats"]) if self._shared else super().stats

    def state_dict(self) -> dict[str, Any]:
        """Plain data, which says which prompts have been handed over. Save it after training on them."""
        return dict(self._shared["state"]) if self._shared else super().state_dict()

    async def _take(self, size: int) -> list[Group]:
        async with self._reading:
            if self._handing is None:
                if self._is_closed:
                    return []
                self._handing = _on_own_thread(
                    await self._lead(size) if self._peers.rank == 0 else self._follow
                )
            await asyncio.wait([self._handing])
            handed, self._handing = self._handing, None
            if not handed.result():
                await self.close()
            return handed.result()

    async def _lead(self, size: int) -> Callable[[], list[Group]]:
        """Takes a batch, and returns the blocking call that hands it, or the error instead, to the others."""
        taken: Future[list[Group]] = Future()
        try:
            taken.set_result(await super()._take(size))
        except Exception as error:
            taken.set_exception(error)
        progress = {"state": self.state_dict(), "stats": asdict(self.stats)}

        def send() -> list[Group]:
            self._peers.on_rank_zero(lambda: _encode(taken.result(), progress), bytes)
            return taken.result()

        return send

    def _follow(self) -> list[Group]:
        self._shared, groups = values.decode(self._peers.on_rank_zero(bytes, bytes))
        return [_read_group(each) for each in groups]


def _on_own_thread(work: Callable[[], T]) -> "asyncio.Future[T]":
    """A pool's thread that waits for another rank would keep Ctrl-C from ending the program."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="rollout-fleet-peers", daemon=True).start()
    return asyncio.wrap_future(result)


def _encode(groups: list[Group], progress: dict[str, Any]) -> bytes:
    def plain(trajectory: Trajectory) -> dict[str, Any]:
        versions = (trajectory.oldest_version, *trajectory.versions)
        epochs, numbers = (
            [each and getattr(each, part) for each in versions] for part in ("epoch", "version")
        )
        return vars(trajectory) | {"versions": [epochs, numbers], "oldest_version": None}

    try:
        return values.encode(
            [progress, [vars(each) | {"trajectories": [*map(plain, each)]} for each in groups]]
        )
    except (TypeError, ValueError) as error:
        raise TypeError(f"A batch cannot be sent to the other ranks that train on it: {error}.") from error


def _read_group(fields: dict[str, Any]) -> Group:
    def read(fields: dict[str, Any]) -> Trajectory:
        pairs = list(zip(*fields["versions"], strict=True))
        named = {pair: None if pair[0] is None else WeightVersion(*pair) for pair in set(pairs)}
        oldest, *versions = (named[pair] for pair in pairs)
        return replace(Trajectory(**fields), versions=versions, oldest_version=oldest)

    return replace(Group(**fields), trajectories=[*map(read, fields["trajectories"])])
