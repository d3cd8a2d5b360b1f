"""The queue against a model of plain dicts, through crashed writers and readers, repeats and restarts."""

import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from rollout_fleet import LeaseLost, QueueError, TrajectoryQueue, WholeGroups
from rollout_fleet.queue.index import writing
from rollout_fleet.queue.messages import NotYet
from rollout_fleet.runtime.world import World
from tests.unit.queue.support import SkippingClock

GROUP_SIZE, MAX_ROWS, LEASE_SECONDS = 2, 8, 10_000
FIELDS = {"reward": ["text"], "train": ["text", "reward"]}
row_ids = st.lists(st.integers(0, 11), min_size=1, max_size=6, unique=True)
consecutive_ids = st.integers(0, 8).map(lambda first: list(range(first, first + 4)))


def group_of(row):
    """The last four rows have none."""
    return row // GROUP_SIZE if row < 8 else None


class Crash(BaseException):
    pass


@dataclass
class Row:
    version: int
    values: dict = field(default_factory=dict)
    finished_by: set = field(default_factory=set)

    @property
    def is_live(self):
        return "train" not in self.finished_by


@dataclass(eq=False)
class Lease:
    task: str
    batch: object
    is_late: bool = False
    is_lost: bool = False


class QueueMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.written = 0
        self.clock = SkippingClock()
        self.surroundings = ExitStack()
        self.surroundings.enter_context(World(clock=self.clock).entered())
        self.surroundings.enter_context(patch("os.fsync"))  # nothing here loses power
        self.rows, self.leases, self.handles = {}, [], []
        self.trainer_waits = False
        self.open()

    def open(self):
        self.queue = TrajectoryQueue(
            self.folder.name, max_rows=MAX_ROWS, free_after="train", lease_seconds=LEASE_SECONDS
        )
        self.queue._connection.store.chunk_bytes = 12
        self.handles.append(self.queue)

    def teardown(self):
        for handle in self.handles[:-1]:
            handle.close()
        self.queue.close(delete=True)
        self.surroundings.close()
        assert not Path(self.folder.name).exists()
        self.folder.cleanup()

    def members(self, row):
        return (
            [row]
            if group_of(row) is None
            else [each for each in self.rows if group_of(each) == group_of(row)]
        )

    def values_for(self, name, ids):
        """A row that has the field gets the same value again."""
        self.written += 1
        had = {row: self.rows[row].values.get(name) for row in ids if row in self.rows}
        return [had.get(row) or f"{name[0]}{row}.{self.written}" for row in ids]

    @precondition(lambda self: any(row.is_live for row in self.rows.values()))
    @rule(which=st.integers(0, 11))
    def another_value_is_refused_whole(self, which):
        live = [key for key, row in self.rows.items() if row.is_live]
        key = live[which % len(live)]
        with pytest.raises(QueueError, match="already has another value"):
            self.queue.put({"extra": [0], next(iter(self.rows[key].values)): ["other"]}, ids=[key])

    def note_values(self, name, ids, values):
        for row, value in zip(ids, values, strict=True):
            self.rows[row].values.setdefault(name, value)

    @rule(
        ids=row_ids | consecutive_ids,
        name=st.sampled_from(["text", "text", "reward"]),
        version=st.integers(0, 3),
        fate=st.sampled_from(["returns", "returns", "returns", "dies before", "dies after"]),
    )
    def put(self, ids, name, version, fate):
        is_grouped = group_of(ids[0]) is not None
        ids = [row for row in ids if (group_of(row) is not None) == is_grouped]
        groups = {"groups": [*map(group_of, ids)], "group_size": GROUP_SIZE} if is_grouped else {}
        values, new = self.values_for(name, ids), [row for row in ids if row not in self.rows]
        starting = [row for row in new if not (is_grouped and self.members(row))]
        fits = not starting or len(starting) + sum(row.is_live for row in self.rows.values()) <= MAX_ROWS
        run = self.queue._connection.backend.run

        outcomes = []

        def dying(operation, *arguments):
            if operation is not writing.commit:
                return run(operation, *arguments)
            if fate != "dies before":
                outcomes.append(run(operation, *arguments))
            if fate != "returns":
                raise Crash
            return outcomes[-1]

        with patch.object(self.queue._connection.backend, "run", dying), suppress(Crash, TimeoutError):
            self.queue.put({name: values}, ids=ids, versions=version, timeout=0, **groups)
        is_taken = bool(outcomes) and not isinstance(outcomes[-1], NotYet)
        # The limit may give way to a trainer that waits. When it must is tested in test_waiting.py.
        assert fate == "dies before" or is_taken == fits or (is_taken and self.trainer_waits)
        if is_taken:
            self.rows |= {row: Row(version) for row in new}
            for row in map(self.rows.get, ids):
                if row.is_live and name not in row.values:
                    row.version = min(row.version, version)
            self.note_values(name, ids, values)

    @rule(
        task=st.sampled_from(sorted(FIELDS)), size=st.integers(1, 3), oldest=st.sampled_from([0, 0, 0, 1, 2])
    )
    def get(self, task, size, oldest):
        for lease in self.leases:
            lease.is_lost |= lease.is_late and lease.task == task
        held = {
            row for each in self.leases if each.task == task and not each.is_lost for row in each.batch.ids
        }
        free = [
            key
            for key, row in self.rows.items()
            if row.is_live and task not in row.finished_by and key not in held
        ]
        stale = [row for row in free if min(self.rows[each].version for each in self.members(row)) < oldest]
        for row in stale:
            self.rows[row].finished_by.add(task)
        ready = [row for row in free if row not in stale and self.rows[row].values.keys() >= {*FIELDS[task]}]
        units = [[row] for row in ready]
        if task == "train":
            groups = [self.members(row) for row in self.rows if self.members(row)[0] == row]
            units = [
                each
                for each in groups
                if {*each} <= {*ready} and (len(each) == GROUP_SIZE or group_of(each[0]) is None)
            ]

        sampler = WholeGroups() if task == "train" else None
        try:
            batch = self.queue.get(
                task, FIELDS[task], size, sampler=sampler, version=3, max_staleness=3 - oldest, timeout=0
            )
        except TimeoutError:
            assert len(units) < size
            self.trainer_waits |= task == "train"
            return
        self.trainer_waits &= task != "train"
        assert len(units) >= size and batch.ids == [row for unit in units[:size] for row in unit]
        assert batch.group_ids == [*map(group_of, batch.ids)]
        assert dict(batch) == {
            name: [self.rows[row].values[name] for row in batch.ids] for name in FIELDS[task]
        }
        self.leases.append(Lease(task, batch))

    @precondition(lambda self: self.leases)
    @rule(which=st.integers(0, 5), writes=st.booleans(), succeeds=st.sampled_from([True, True, False]))
    def end_a_batch(self, which, writes, succeeds):
        lease = self.leases.pop(which % len(self.leases))
        batch, values = lease.batch, self.values_for("reward", lease.batch.ids)
        if lease.is_lost:
            with pytest.raises(LeaseLost):
                batch.write({"reward": values}) if writes else batch.ack()
            return
        if writes:
            batch.write({"reward": values})
            self.note_values("reward", batch.ids, values)
        if not succeeds:
            batch.release()
            return
        batch.ack()
        for row in batch.ids:
            self.rows[row].finished_by.add(lease.task)

    @rule()
    def everything_stands_still_and_a_new_process_starts(self):
        """The old readers may be dead, or may wake up later."""
        self.clock.skip(LEASE_SECONDS + 1)
        for lease in self.leases:
            lease.is_late = True
        self.open()

    @precondition(lambda self: len(self.rows) > 9)
    @rule()
    def clear(self):
        self.queue.clear()
        self.rows, self.leases = {}, []

    @invariant()
    def it_holds_just_the_live_rows(self):
        live, stats = [row for row in self.rows.values() if row.is_live], self.queue.stats()
        assert stats.rows == len(live)
        assert stats.bytes == sum(1 + len(value) for row in live for value in row.values.values())


TestQueueMachine = QueueMachine.TestCase
TestQueueMachine.settings = settings(max_examples=80, stateful_step_count=60)
