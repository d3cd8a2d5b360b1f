"""Brings each sharded tensor, whole, to the one rank that publishes it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard

BUCKET_BYTES = 128 * 2**20
"""How much a rank receives in one call, unless a single tensor is larger."""


class Wanted(NamedTuple):
    """One sharded tensor, with the dtype that it is published in and the rank that is to have it."""

    tensor: Any
    dtype: torch.dtype
    owner: int

    @property
    def nbytes(self) -> int:
        return int(self.tensor.numel() * self.dtype.itemsize)


def gather_to_owners(wanted: Mapping[str, Wanted]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields this rank's own tensors. All ranks must read to the end, as they send meanwhile."""
    for bucket in _plan_buckets(wanted):
        calls: dict[tuple[Any, torch.dtype], dict[str, Wanted]] = defaultdict(dict)
        for name in bucket:
            tensor, dtype, owner = wanted[name]
            if (mesh_dim := _only_sharded_dimension(tensor)) is not None:
                calls[tensor.device_mesh.get_group(mesh_dim), dtype][name] = wanted[name]
            else:
                whole = gather_to_all(tensor, dtype)
                if owner == dist.get_rank():
                    yield name, whole
        for (group, dtype), tensors in calls.items():
            yield from _exchange(group, dtype, tensors)


def gather_to_all(tensor: Any, dtype: torch.dtype) -> torch.Tensor:
    """Returns the whole tensor on every rank. It takes any layout, such as FSDP over tensor parallelism."""
    moved = DTensor.from_local(
        _shard_of(tensor, dtype),
        tensor.device_mesh,
        tensor.placements,
        shape=tensor.shape,
        stride=tensor.stride(),
    )
    return moved.full_tensor()


def _plan_buckets(wanted: Mapping[str, Wanted]) -> list[list[str]]:
    """Returns the names in buckets, each with a part for every owner so that all ranks receive at once."""
    parts: dict[int, list[list[str]]] = defaultdict(list)
    filled: dict[int, int] = {}
    for name, each in sorted(wanted.items()):
        if each.owner not in filled or filled[each.owner] + each.nbytes > BUCKET_BYTES:
            parts[each.owner].append([])
            filled[each.owner] = 0
        parts[each.owner][-1].append(name)
        filled[each.owner] += each.nbytes
    return [list(chain(*bucket)) for bucket in zip_longest(*parts.values(), fillvalue=[])]


def _only_sharded_dimension(tensor: Any) -> int | None:
    """Returns the mesh's dimension if the tensor is cut plainly along just one, as by FSDP2 or HSDP."""
    cuts = [at for at, placement in enumerate(tensor.placements) if not isinstance(placement, Replicate)]
    return cuts[0] if len(cuts) == 1 and type(tensor.placements[cuts[0]]) is Shard else None


def _exchange(
    group: Any, dtype: torch.dtype, tensors: Mapping[str, Wanted]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Sends each shard to its tensor's owner in one all-to-all, and yields this rank's tensors whole.

    Under HSDP several groups hold the same shards, and only the group that has the owner sends them.
    """
    ranks = dist.get_process_group_ranks(group)
    owned = {rank: [name for name, each in tensors.items() if each.owner == rank] for rank in ranks}
    shards = [[_shard_of(tensors[name].tensor, dtype).flatten() for name in owned[rank]] for rank in ranks]
    if not any(shards):
        return
    own = owned[dist.get_rank()]
    shapes = [_shard_shapes(tensors[name].tensor, len(ranks)) for name in own]
    counts = [[each[sender].numel() for each in shapes] for sender in range(len(ranks))]

    sent = torch.cat([shard for for_rank in shards for shard in for_rank])
    sent_bytes = [sum(shard.nbytes for shard in for_rank) for for_rank in shards]
    del shards
    received = sent.new_empty(sum(map(sum, counts)))
    received_bytes = [sum(row) * dtype.itemsize for row in counts]
    # As bytes, since no backend knows every dtype.
    dist.all_to_all_single(
        received.view(torch.uint8), sent.view(torch.uint8), received_bytes, sent_bytes, group
    )
    del sent

    pieces = received.split([count for row in counts for count in row]) if own else ()
    for index, name in enumerate(own):
        parts = [
            piece.view(shape) for piece, shape in zip(pieces[index :: len(own)], shapes[index], strict=True)
        ]
        yield name, torch.cat(parts, _cut_dimension(tensors[name].tensor))


def _shard_of(tensor: Any, dtype: torch.dtype) -> torch.Tensor:
    """Returns this rank's shard, cast so that less travels, and on the device from which NCCL sends."""
    shard: torch.Tensor = tensor.detach().to_local().to(tensor.device_mesh.device_type, dtype)
    return shard


def _cut_dimension(tensor: Any) -> int:
    return next(placement.dim for placement in tensor.placements if isinstance(placement, Shard))


def _shard_shapes(tensor: Any, ranks: int) -> Sequence[torch.Size]:
    """Returns each rank's shape. DTensor cuts as `torch.chunk` does, so the last may be short or empty."""
    dim = _cut_dimension(tensor)
    length, shape = tensor.shape[dim], list(tensor.shape)
    step = math.ceil(length / ranks)
    shapes = []
    for rank in range(ranks):
        shape[dim] = max(0, min(step, length - rank * step))
        shapes.append(torch.Size(shape))
    return shapes
