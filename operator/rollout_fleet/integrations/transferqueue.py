"""`TransferQueueStore`: a queue's values in TransferQueue, for data that outgrows one machine.

Only its key-value calls are used, with a key for each chunk of rows. Its cost is mostly for each key, and it
sees nothing but bytes. Who has read what stays in the queue's index.
"""

import asyncio
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from rollout_fleet.integrations.extras import require
from rollout_fleet.queue.errors import QueueError
from rollout_fleet.queue.storage.arrays import Buffer
from rollout_fleet.queue.storage.stores import Span, split_into_calls

require("transfer_queue", "transferqueue")

import ray  # noqa: E402
import torch  # noqa: E402
import transfer_queue as tq  # noqa: E402
from tensordict import TensorDict  # noqa: E402

__all__ = ["TransferQueueStore"]

T = TypeVar("T")

PARTITION = "rollout-fleet"
_FIELD = "bytes"
_STORAGE_UNIT = "TransferQueueStorageUnit#{}"


class TransferQueueStore:
    """The store in this Ray cluster's TransferQueue, whatever its backend. It never starts or stops one."""

    kind = "TransferQueue"
    chunk_bytes = 2**19

    def __init__(self, *, timeout: float = 60) -> None:
        """`timeout` is for one call to TransferQueue, in seconds."""
        if not timeout > 0:
            raise ValueError(f"timeout must be above 0, but it is {timeout}.")
        self._timeout = timeout
        self._dead_units: set[str] = set()

    def write(self, chunks: Mapping[str, Buffer]) -> None:
        if filled := {name: data for name, data in chunks.items() if len(data)}:
            self._run("write", self._put(filled))

    def read(self, spans: Sequence[Span]) -> list[Buffer | None]:
        """Fetches each chunk whole, and once, however many spans lie in it."""
        positions: dict[str, list[int]] = {}
        for position, span in enumerate(spans):
            positions.setdefault(span.chunk, []).append(position)
        found: list[Buffer | None] = [None] * len(spans)
        for names in split_into_calls(positions, lambda _: self.chunk_bytes):
            for name, data in zip(names, self._run("read", self._get(names)), strict=True):
                for position in positions[name]:
                    _, start, size = spans[position]
                    found[position] = None if data is None else bytes(data[start : start + size])
        return found

    def delete(self, chunks: Sequence[str]) -> None:
        self._run("delete", self._clear(list(chunks)))

    def _run(self, action: str, call: Coroutine[Any, Any, T]) -> T:
        """Runs the call on the loop of TransferQueue's client, whose own blocking calls have no deadline."""
        try:
            client = _client()
            self._dead_units = _find_dead_units(client)
            result: T = client._run_coroutine(call)
        except TimeoutError:
            raise QueueError(f"TransferQueue did not answer a {action} in {self._timeout:g} s.") from None
        except QueueError:
            call.close()
            raise
        except Exception as error:
            raise QueueError(f"TransferQueue failed to {action}: {error}") from error
        return result

    async def _put(self, chunks: Mapping[str, Buffer]) -> None:
        if self._dead_units:
            raise QueueError(
                "A storage unit of TransferQueue has died, so it takes no more writes. Start it anew."
            )
        tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in chunks.values()]
        column = torch.nested.as_nested_tensor(tensors, layout=torch.jagged)
        async with asyncio.timeout(self._timeout):
            await tq.async_kv_batch_put(list(chunks), PARTITION, TensorDict({_FIELD: column}, [len(chunks)]))

    async def _get(self, names: list[str]) -> list[memoryview | None]:
        """Returns each chunk, or None if it is gone.

        TransferQueue does not say which keys it lacks, so after a miss each is asked for by itself.
        """
        try:
            async with asyncio.timeout(self._timeout):
                values = [] if await self._any_on_dead_unit(names) else await _get_present(names)
        except tq.StorageKeyNotFoundError:
            values = []
        except ValueError as error:
            if not any(words in str(error) for words in ("were not found", "are not ready")):
                raise
            values = []
        if len(values) == len(names):
            return [value.numpy().data if torch.is_tensor(value) else None for value in values]
        if len(names) == 1:
            return [None]
        return [each for name in names for each in await self._get([name])]

    async def _clear(self, names: list[str]) -> None:
        async with asyncio.timeout(self._timeout):
            if self._dead_units:
                names = [name for name in names if not await self._any_on_dead_unit([name])]
            try:
                if names:
                    await tq.async_kv_clear(names, PARTITION)
            except RuntimeError:
                # Yuanrong's manager cannot clear a key whose write broke off, until it has a value.
                await self._put(dict.fromkeys(names, b"\0"))
                await tq.async_kv_clear(names, PARTITION)

    async def _any_on_dead_unit(self, names: list[str]) -> bool:
        if not self._dead_units:
            return False
        client = tq.get_client()
        found = await client.async_kv_retrieve_meta(names, PARTITION)
        return not self._dead_units.isdisjoint(client.storage_manager._group_by_hash(found.global_indexes))


async def _get_present(names: list[str]) -> Sequence[Any]:
    found = (await tq.async_kv_batch_get(names, PARTITION)).get(_FIELD)
    return [] if found is None else list(found.unbind() if torch.is_tensor(found) else found.tolist())


def _client() -> Any:
    """Returns this process's client of TransferQueue, which it connects first if need be."""
    if not ray.is_initialized():
        raise QueueError("TransferQueue runs on Ray. Call ray.init() first.")
    try:
        return tq.get_client()
    except AssertionError:
        if "TransferQueueController" not in _living_actors():
            raise QueueError(
                "This Ray cluster has no TransferQueue. Call transfer_queue.init() first."
            ) from None
    tq.init()  # it joins the one that runs
    return tq.get_client()


def _find_dead_units(client: Any) -> set[str]:
    """Returns SimpleStorage's dead units. They never come back, and a call to one would only time out."""
    units = list(getattr(client.storage_manager, "storage_unit_infos", ()))
    living = _living_actors() if units else set()
    return {unit for rank, unit in enumerate(units) if _STORAGE_UNIT.format(rank) not in living}


def _living_actors() -> set[str]:
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    return {actor["name"] for actor in actors}
