"""Checks a run's first version, before the run shuts out the one before it."""

import asyncio
import logging
import zlib
from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec

from rollout_fleet.client.connection.gateway import GatewayClient, GatewayRefusal
from rollout_fleet.client.errors import SyncFailed, Unavailable
from rollout_fleet.client.loop_thread import wait_on
from rollout_fleet.client.trainer.weights_source import Source, check_whole, is_sharded
from rollout_fleet.protocol.http import DTYPES_PATH
from rollout_fleet.protocol.served_model import WeightSamples
from rollout_fleet.protocol.upload import FIT_PATH
from rollout_fleet.tensors.dtypes import Bits
from rollout_fleet.tensors.tensor import is_finite
from rollout_fleet.weights.checks.model_files import CHECKED_FILES
from rollout_fleet.weights.checks.verdict import FitVerdict, VersionOutline
from rollout_fleet.weights.format.blocks import Block, Tensors
from rollout_fleet.weights.format.manifest import record_tensors
from rollout_fleet.weights.importers import peft
from rollout_fleet.weights.parallel import merged
from rollout_fleet.weights.store.process_group import ProcessGroup
from rollout_fleet.weights.store.writer import Contents

log = logging.getLogger("rollout_fleet")

_ANSWER_SECONDS = 30
_COMPARED_VALUES = 64


def check_fit(
    contents: Contents,
    source: Source | None,
    process_group: ProcessGroup,
    gateway: GatewayClient,
    loop: asyncio.AbstractEventLoop,
) -> FitVerdict:
    """Returns a replica's verdict on the version, and raises if the fleet would refuse it."""
    files = {**(source.config_files if source else {}), **contents.side_files}
    base_samples = process_group.on_every_rank(
        lambda: source.sample_base() if source and process_group.rank == 0 else {}
    )
    outline = _outline(contents.tensors, files, base_samples, process_group)
    verdict = process_group.on_rank_zero(lambda: wait_on(loop, _ask_verdict(gateway, outline)), FitVerdict)
    if verdict.fault:
        raise SyncFailed(f"The run was not begun (BadWeights): {verdict.fault}")
    return verdict


def _outline(
    tensors: Tensors, files: Mapping[str, bytes], base_samples: WeightSamples, process_group: ProcessGroup
) -> VersionOutline:
    """Returns what a replica needs to judge the version. Each rank hashes and checks its own share."""

    def inspect() -> tuple[dict[str, str], set[str]]:
        non_finite = set()

        def check(block: Block, parts: Sequence[Bits]) -> None:
            for span, part in zip(block.spans, parts, strict=True):
                if not is_finite(tensors.tensor_specs[span.name].dtype, part):
                    non_finite.add(span.name)

        return tensors.watched(check).hash(process_group.own_ranges(tensors.ranges)), non_finite

    shares = process_group.all_gather(inspect, tuple[dict[str, str], set[str]])
    checked = set(CHECKED_FILES)
    if base_samples:  # the values of an adapter's base say more than its name, which may be that of a copy
        checked.discard(peft.CONFIG_NAME)
    return VersionOutline(
        tensors=record_tensors(tensors.tensor_specs, merged(hashes for hashes, _ in shares)),
        non_finite=frozenset().union(*(names for _, names in shares)),
        files={name: data for name, data in files.items() if name in checked},
        base_samples=base_samples,
    )


@contextmanager
def comparing_ranks(source: Source, process_group: ProcessGroup) -> Iterator[None]:
    """Checks that the plain tensors which the block reads from `source` are the same on every rank.

    Each rank publishes its share of them, so ranks that began from different weights would publish a mixture.
    """
    fingerprints: dict[str, int] = {}

    def watch(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in pairs:
            if not is_sharded(tensor):
                check_whole(name, tensor)
                fingerprints[name] = _fingerprint(tensor)
            yield name, tensor

    def compare(rank_zeros: Mapping[str, int]) -> None:
        differing = [name for name, own in fingerprints.items() if rank_zeros.get(name, own) != own]
        if differing:
            raise ValueError(
                f"Tensor {min(differing)} is no DTensor, yet it differs between the ranks. Give every rank "
                "the same whole tensors, or begin the run on one rank with collective=False."
            )

    if process_group.size > 1:
        source.pairs = watch(source.pairs)
    yield
    rank_zeros = process_group.on_rank_zero(lambda: fingerprints, dict[str, int])
    process_group.all_gather(partial(compare, rank_zeros))


def _fingerprint(tensor: Any) -> int:
    """Returns a hash of a few values from all over the tensor."""
    import torch

    values = tensor.detach().reshape(-1)[:: tensor.numel() // _COMPARED_VALUES + 1]
    return zlib.crc32(bytes(values.clone(memory_format=torch.contiguous_format).view(torch.uint8).tolist()))


async def ask_dtypes(gateway: GatewayClient) -> dict[str, str]:
    """Returns the dtype in which the engines hold each tensor."""
    answer = await _ask("publishes its tensors uncast", gateway.call("GET", DTYPES_PATH))
    return msgspec.json.decode(answer, type=dict[str, str])


async def _ask_verdict(gateway: GatewayClient, outline: VersionOutline) -> FitVerdict:
    call = gateway.call("POST", FIT_PATH, msgspec.json.encode(outline))
    answer = await _ask("claims its epoch with its weights unchecked", call)
    return msgspec.json.decode(answer, type=FitVerdict)


async def _ask(consequence: str, call: Awaitable[bytes]) -> bytes:
    """Returns the answer, or an empty JSON object if no replica can give one.

    A trainer that writes to a store need not reach the gateway, so that only logs the `consequence`.
    """
    try:
        async with asyncio.timeout(_ANSWER_SECONDS):
            return await call
    except (GatewayRefusal, Unavailable, TimeoutError) as error:
        if isinstance(error, GatewayRefusal) and error.status != HTTPStatus.NOT_FOUND:
            raise
        log.warning("This run %s, as no replica answered: %r", consequence, error)
        return b"{}"
