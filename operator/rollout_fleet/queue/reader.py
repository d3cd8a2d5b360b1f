"""One read, from the wait for a batch to its values."""

import contextlib
import logging
import math
from dataclasses import replace

from rollout_fleet.queue.backend import QueueBackend, lock_deadline
from rollout_fleet.queue.batch import Batch
from rollout_fleet.queue.connection import Connection, Waiter
from rollout_fleet.queue.errors import QueueError, RowsLost, StreamStopped
from rollout_fleet.queue.index import leases, reading
from rollout_fleet.queue.messages import Grant, Key, NotYet, ReadRequest, ReadyRow
from rollout_fleet.queue.samplers import SamplerFunction
from rollout_fleet.queue.storage import chunks
from rollout_fleet.runtime import clock, randomness

log = logging.getLogger("rollout_fleet")

_MAX_IDS_IN_MESSAGE = 20


def read(
    connection: Connection, request: ReadRequest, sampler: SamplerFunction | None, timeout: float
) -> Batch | None:
    """Waits for a batch and returns it, or returns None if the task has had all of a finished partition."""
    waiter = Waiter(connection.backend, timeout)
    warn_at = clock.monotonic() + connection.lease_seconds
    while True:
        backend = connection.backend
        with lock_deadline(waiter.deadline):
            answer = _take_with(sampler, backend, request) if sampler else backend.run(reading.take, request)
        if isinstance(answer, Grant):
            if batch := _fetch(connection, request, answer):
                return batch
            request = replace(request, token=randomness.token_hex(16))
        elif answer.is_over:
            return None
        elif answer.failure:
            raise StreamStopped(
                f"The stream that writes to partition {request.partition!r} stopped: {answer.failure}"
            )
        elif not waiter.wait(answer):
            with lock_deadline(waiter.deadline):
                cause = backend.run(reading.explain, request)
            raise TimeoutError(
                f"Task {request.task!r} had no batch of {request.min_size} from partition "
                f"{request.partition!r} in {timeout:g} s. {cause}"
            )
        elif not answer.may_grow and clock.monotonic() > warn_at:
            warn_at = math.inf
            _warn_if_waiting_for_itself(connection, request)


def _warn_if_waiting_for_itself(connection: Connection, request: ReadRequest) -> None:
    held = connection.held_leases(request.partition, request.task)
    if any(lease.token not in request.holding for lease in held):
        log.warning(
            "Task %r is at its end, and waits for batches that this process holds. If the caller holds them "
            "itself, give them to get() as `holding`.",
            request.task,
        )


def _take_with(sampler: SamplerFunction, backend: QueueBackend, request: ReadRequest) -> Grant | NotYet:
    """Leases the rows that a user's function chooses.

    The function runs outside any transaction, so that it holds up nobody. If another reader takes one of its
    rows meanwhile, it runs again.
    """
    while True:
        rows, not_yet = backend.run(reading.offer, request)
        chosen = _call_sampler(sampler, rows, request.size, is_last=not not_yet.may_grow)
        if not chosen:
            if rows and not_yet.is_over:
                raise QueueError(
                    f"Partition {request.partition!r} is finished, but the sampler of task {request.task!r} "
                    f"takes none of the {len(rows)} rows that it is offered. Read them with another sampler."
                )
            backend.run(reading.decline, request, len(rows))
            return not_yet
        offered = {row.id for row in rows}
        keys = [row.id for row in chosen if isinstance(row, ReadyRow) and row.id in offered]
        if len(set(keys)) < len(chosen):
            raise ValueError(f"A sampler must return rows that it was given, each once, not {chosen!r:.200}.")
        if grant := backend.run(reading.claim, request, keys):
            return grant


def _call_sampler(sampler: SamplerFunction, rows: list[ReadyRow], size: int, is_last: bool) -> list[ReadyRow]:
    """Returns the sampler's choice. When no more rows will come, it asks for ever shorter batches."""
    if not rows:
        return []
    shorter_sizes = range(min(size - 1, len(rows)), 0, -1) if is_last else ()
    for each in (size, *shorter_sizes):
        if chosen := list(sampler(list(rows), each) or ()):
            return chosen
    return []


def _fetch(connection: Connection, request: ReadRequest, grant: Grant) -> Batch | None:
    """Reads the granted rows' values. Returns None if the rows were freed or cleared meanwhile."""
    lease = connection.start_renewing(request)
    try:
        fields, damaged = chunks.gather(connection.store, grant.pieces)
        if not damaged:
            return Batch(connection, lease, grant, fields)
        missing = [grant.keys[position] for position in sorted(damaged)]
        removed = connection.backend.run(leases.report_lost, lease.token, missing)
    except BaseException:
        connection.stop_renewing(lease)
        with contextlib.suppress(QueueError):
            connection.backend.run(leases.release, [lease.token])
        raise
    connection.stop_renewing(lease)
    if removed:
        message = _describe_loss(connection.store.kind, request.partition, set(missing), removed)
        raise RowsLost(message, removed)
    return None


def _describe_loss(store: str, partition: str, missing: set[Key], removed: list[Key]) -> str:
    lost = [key for key in removed if key in missing]
    text = (
        f"The {store} has lost or damaged these rows of partition {partition!r}: {_list_ids(lost)}. "
        "They have left the queue"
    )
    if others := [key for key in removed if key not in missing]:
        text += f", and so has the rest of their groups: {_list_ids(others)}"
    return text + ". Read again for the other rows."


def _list_ids(keys: list[Key]) -> str:
    text = ", ".join(map(repr, keys[:_MAX_IDS_IN_MESSAGE]))
    more = len(keys) - _MAX_IDS_IN_MESSAGE
    return f"{text} and {more} more" if more > 0 else text
