"""One read, from the wait for a batch to its values."""

import contextlib
import logging
import math
from dataclasses import replace

from rollout_fleet.queue.backend import QueueBackend, lock_deadline
from rollout_fleet.queue.batch import Batch
from rollout_fleet.queue.connection import Connection, Patience
from rollout_fleet.queue.errors import QueueError, RowsLost, StreamStopped
from rollout_fleet.queue.index import leases, reading
from rollout_fleet.queue.messages import Ask, Grant, Key, NotYet, ReadyRow
from rollout_fleet.queue.samplers import OwnSampler
from rollout_fleet.queue.storage import chunks
from rollout_fleet.runtime import clock, randomness

log = logging.getLogger("rollout_fleet")

_NAMED_ROWS = 20


def read(connection: Connection, ask: Ask, sampler: OwnSampler | None, seconds: float) -> Batch | None:
    patience = Patience(connection.backend, seconds)
    warn_at = clock.monotonic() + connection.lease_seconds
    while True:
        backend = connection.backend
        with lock_deadline(patience.deadline):
            answer = _sample(backend, ask, sampler) if sampler else backend.run(reading.take, ask)
        if isinstance(answer, Grant):
            if batch := _fetch(connection, ask, answer):
                return batch
            ask = replace(ask, token=randomness.token_hex(16))
        elif answer.is_over:
            return None
        elif answer.failure:
            raise StreamStopped(
                f"The stream that writes to partition {ask.partition!r} stopped: {answer.failure}"
            )
        elif not patience.wait(answer):
            with lock_deadline(patience.deadline):
                cause = backend.run(reading.explain, ask)
            raise TimeoutError(
                f"Task {ask.task!r} had no batch of {ask.min_size} from partition {ask.partition!r} in "
                f"{seconds:g} s. {cause}"
            )
        elif not answer.may_grow and clock.monotonic() > warn_at:
            warn_at = math.inf
            _warn_of_own_batches(connection, ask)


def _warn_of_own_batches(connection: Connection, ask: Ask) -> None:
    if any(each.ask.token not in ask.holding for each in connection.holds(ask.partition, ask.task)):
        log.warning(
            "Task %r is at its end, and waits for batches that this process holds. If the caller holds them "
            "itself, give them to get() as `holding`.",
            ask.task,
        )


def _sample(backend: QueueBackend, ask: Ask, sampler: OwnSampler) -> Grant | NotYet:
    """The user's function runs here, outside any transaction. If another reader is quicker, it runs again."""
    while True:
        rows, not_yet = backend.run(reading.offer, ask)
        offered = {row.id for row in rows}
        if not (chosen := _choose(sampler, rows, ask.size, is_last=not not_yet.may_grow)):
            if rows and not_yet.is_over:
                raise QueueError(
                    f"Partition {ask.partition!r} is finished, but the sampler of task {ask.task!r} takes "
                    f"none of the {len(rows)} rows that it is offered. Read them with another sampler."
                )
            backend.run(reading.decline, ask, len(rows))
            return not_yet
        keys = [row.id for row in chosen if isinstance(row, ReadyRow) and row.id in offered]
        if len(set(keys)) < len(chosen):
            raise ValueError(f"A sampler must return rows that it was given, each once, not {chosen!r:.200}.")
        if grant := backend.run(reading.claim, ask, keys):
            return grant


def _choose(sampler: OwnSampler, rows: list[ReadyRow], size: int, is_last: bool) -> list[ReadyRow]:
    """When no more rows will come, it asks for ever shorter batches."""
    shorter = range(min(size - 1, len(rows)), 0, -1) if is_last else ()
    for each in (size, *shorter) if rows else ():
        if chosen := list(sampler(list(rows), each) or ()):
            return chosen
    return []


def _fetch(connection: Connection, ask: Ask, grant: Grant) -> Batch | None:
    """None if rows left the queue while they were being read."""
    hold = connection.hold(ask)
    try:
        fields, places = chunks.gather(connection.store, grant.pieces)
        if not places:
            return Batch(connection, hold, grant, fields)
        missing = [grant.keys[place] for place in sorted(places)]
        lost = connection.backend.run(leases.report_lost, ask.token, missing)
    except BaseException:
        connection.drop(hold)
        with contextlib.suppress(QueueError):
            connection.backend.run(leases.release, [ask.token])
        raise
    connection.drop(hold)
    if lost:
        raise RowsLost(_describe_loss(connection.store.kind, ask.partition, missing, lost), lost)
    return None


def _describe_loss(store: str, partition: str, missing: list[Key], lost: list[Key]) -> str:
    def listed(keys: list[Key]) -> str:
        more = f" and {len(keys) - _NAMED_ROWS} more" if len(keys) > _NAMED_ROWS else ""
        return ", ".join(map(repr, keys[:_NAMED_ROWS])) + more

    absent = set(missing)
    text = f"The {store} has lost or damaged these rows of partition {partition!r}: "
    text += f"{listed([key for key in lost if key in absent])}. They have left the queue"
    if others := [key for key in lost if key not in absent]:
        text += f", and so has the rest of their groups: {listed(others)}"
    return text + ". Read again for the other rows."
