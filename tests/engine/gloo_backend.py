"""A weight transfer backend for vLLM that is its NCCL one but for the broadcast. It runs in the engine."""

from datetime import timedelta

import torch
import torch.distributed as dist


def join_group(port, rank, size):
    patience = timedelta(seconds=120)
    store = dist.TCPStore("127.0.0.1", port, size, is_master=rank == 0, timeout=patience)
    options = dist.ProcessGroupGloo._Options()
    options._devices, options._timeout = [dist.ProcessGroupGloo.create_device("127.0.0.1")], patience
    return dist.ProcessGroupGloo(store, rank, size, options)


def register():
    from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
    from vllm.distributed.weight_transfer.nccl_common import _worker_group_rank
    from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

    class GlooTransfer(NCCLWeightTransferEngine):
        def init_transfer_engine(self, info):
            rank = _worker_group_rank(info.rank_offset, self.parallel_config)
            self._group = join_group(info.master_port, rank, info.world_size)

        def update_weights(self, update_info):
            info = self.parse_update_info(update_info)
            for name, dtype, shape in zip(info.names, info.dtype_names, info.shapes, strict=True):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype))
                self._group.broadcast(tensor, 0).wait()
                self.model.load_weights([(name, tensor)])

    WeightTransferEngineFactory.register_engine("gloo", GlooTransfer)
