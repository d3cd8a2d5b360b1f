"""The work that only reads the parameters. It runs in threads, as calls hold up decoding."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from rollout_fleet.plugin.worker.learning.live_map import LiveMap
from rollout_fleet.plugin.worker.learning.rebuild import Rebuild
from rollout_fleet.plugin.worker.proof.placement import holds
from rollout_fleet.plugin.worker.staged import StagedWeights
from rollout_fleet.plugin.worker.strategies.batches import Edit
from rollout_fleet.plugin.worker.strategies.devices import aside
from rollout_fleet.plugin.worker.strategies.edits import (
    GivenUp,
    budget_for,
    find_edits,
    follow_changes,
    within,
)
from rollout_fleet.plugin.worker.strategies.tile_edits import TileEdits
from rollout_fleet.plugin.worker.strategies.writes import Drifted, Write
from rollout_fleet.plugin.worker.streamed import StreamFailed
from rollout_fleet.protocol.engine import RankReply, TileHash
from rollout_fleet.tensors.heap import trim_heap

log = logging.getLogger("vllm.rollout_fleet")

_Open = Callable[[], StagedWeights]

_REBUILT_BUDGET = 2**26
"""So many rebuilt elements may always change. One new scale moves a whole quantized tensor."""


class Job(ABC):
    """A comparison that only reads the parameters. It starts at once, so subclasses call `__init__` last."""

    def __init__(self, name: str, live_map: LiveMap) -> None:
        self.name = name
        self.findings = RankReply()
        """What the agent must check across all ranks."""
        self.drift: str | None = None
        """How the parameters were seen to differ from the weights that they should hold."""
        self.error: str | None = None
        """Why the comparison could not be made."""
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(live_map,), daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _run(self, live_map: LiveMap) -> None:
        trim_heap()  # of the last job, and of the write that it prepared
        try:
            with aside(placement.live for placement in live_map.all_placements):
                self._compare(live_map)
        except Drifted as drift:
            self.drift = str(drift)
        except StreamFailed as error:
            self.findings = RankReply(unreadable=str(error))
        except Exception as error:  # nothing was written, and the reload reports any fault that lasts
            log.warning("Could not compare the live parameters", exc_info=True)
            self.error = f"{type(error).__name__}: {error}"

    @abstractmethod
    def _compare(self, live_map: LiveMap) -> None: ...


class Preparation(Job):
    """Prepares the write that leads to the version `digest`."""

    def __init__(
        self,
        name: str,
        live_map: LiveMap,
        open_staged: _Open,
        digest: str,
        held_digest: str | None,
    ) -> None:
        self.digest = digest
        self.write: Write | None = None
        """This stays None if the weights must be reloaded."""
        self.is_confirmed = False
        """Whether the write may be made. With streamed tensors, that is for the agent to say."""
        self._held_digest = held_digest
        self._open_staged = open_staged
        super().__init__(name, live_map)

    def _compare(self, live_map: LiveMap) -> None:
        if not (live_map.placements or live_map.rebuilds):
            return  # a rank with no map finds no edits, and must not take that for the version
        staged = self._open_staged()
        has_delta = self._held_digest is not None and staged.parent == self._held_digest
        edits = chain(
            self._find_tile_edits(live_map, staged),
            _find_placed_edits(live_map, staged, has_delta),
            _find_rebuilt_edits(live_map.rebuilds, staged, has_delta),
        )
        with suppress(GivenUp):
            self.write = Write(edits, self._stop)
            self.is_confirmed = not staged.streamed.tensor_specs

    def _find_tile_edits(self, live_map: LiveMap, staged: StagedWeights) -> Iterator[Edit]:
        """Yields the edits of the streamed tensors, and then notes what the agent must check of them."""
        streamed = staged.streamed
        has_steps = self._held_digest is not None and streamed.parent == self._held_digest
        found = TileEdits(live_map.tiles_of(streamed.tensor_specs), streamed)
        yield from found.follow_steps() if has_steps else found.compare_stream(self._stop)
        if streamed.tensor_specs:
            self.findings = RankReply(
                unconfirmed=True,
                tile_hashes=tuple(found.hashes),
                are_gains=has_steps,
                non_finite=found.non_finite,
            )


def _find_placed_edits(live_map: LiveMap, staged: StagedWeights, has_delta: bool) -> Iterator[Edit]:
    """Yields the edits of the copied tensors. They may be few, so their budget is the whole model's."""
    followed, compared = [], []
    for placement in live_map.without(staged.streamed.tensor_specs).placements:
        if has_delta and placement.is_traceable and staged.has_changes(placement.tensor):
            followed.append(placement)
        elif not (has_delta and staged.is_unchanged(placement.tensor)):
            compared.append(placement)
    yield from follow_changes(followed, staged.changes)
    yield from within(budget_for(live_map.placements), find_edits(compared, staged.tensor))


def _find_rebuilt_edits(
    rebuilds: Sequence[Rebuild], staged: StagedWeights, has_delta: bool
) -> Iterator[Edit]:
    budget = max(budget_for(each for rebuild in rebuilds for each in rebuild.placements), _REBUILT_BUDGET)
    changed = (each for each in rebuilds if not (has_delta and all(map(staged.is_unchanged, each.tensors))))
    edits = (find_edits(each.placements, each.run(staged.tensor).pop) for each in changed)
    return within(budget, chain.from_iterable(edits))


class Audit(Job):
    """Compares the parameters with every tensor in the host copy of the version that is held.

    It starts at `position`, where the last audit was stopped, so frequent swaps leave no parameter unchecked.
    """

    def __init__(self, name: str, live_map: LiveMap, open_staged: _Open, position: int) -> None:
        self.position = position
        self._open_staged = open_staged
        super().__init__(name, live_map)

    def _compare(self, live_map: LiveMap) -> None:
        staged = self._open_staged()
        copied = live_map.without(staged.streamed.tensor_specs)
        for placement, tensor in copied.expected(staged.tensor, self.position):
            if self._stop.is_set():
                return
            if not holds(placement, tensor):
                raise Drifted(placement.parameter)
            self.position += 1
        self.position = 0


class Sweep(Job):
    """Hashes the live tiles of some tensors. It needs no copy of them."""

    def __init__(self, name: str, live_map: LiveMap, tensors: Collection[str]) -> None:
        self._tensors = tensors
        super().__init__(name, live_map)

    def _compare(self, live_map: LiveMap) -> None:
        hashes = []
        for own in live_map.tiles_of(self._tensors):
            if self._stop.is_set():
                return
            hashes.append(TileHash(own.tensor, own.tile, own.hash()))
        self.findings = RankReply(tile_hashes=tuple(hashes))
