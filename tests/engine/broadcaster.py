"""A trainer's side of a direct transfer, to engines that have the backend in `gloo_backend.py`."""

from concurrent.futures import ThreadPoolExecutor

from tests.engine.gloo_backend import join_group
from tests.support.processes import free_port


class TrainerGroup:
    """A process group in which the trainer is rank 0, and the engines' ranks follow."""

    def __init__(self, size):
        self._port, self._size = free_port(), size
        self.init_info = {
            "master_address": "127.0.0.1",
            "master_port": self._port,
            "rank_offset": 1,
            "world_size": size,
        }

    def join(self):
        self._group = join_group(self._port, 0, self._size)

    def broadcast(self, tensors):
        for tensor in tensors:
            self._group.broadcast(tensor.detach(), 0).wait()

    def leave(self):
        del self._group


def build_update_info(tensors):
    return {
        "names": list(tensors),
        "dtype_names": ["float32"] * len(tensors),
        "shapes": [tensor.shape for tensor in tensors.values()],
    }


class Broadcaster:
    """Makes the calls to a fleet that vLLM's trainer-side NCCL engine makes. All of them block."""

    def __init__(self, transfer):
        self._transfer = transfer
        self._group = TrainerGroup(transfer.get_world_size() + 1)
        with ThreadPoolExecutor() as pool:
            joined = pool.submit(transfer.init_weight_transfer_engine, self._group.init_info)
            self._group.join()
            joined.result()

    def send(self, tensors, dies_after=None):
        """Sends one version. With `dies_after`, the trainer drops its connections after so many tensors."""
        self._transfer.start_weight_update()
        with ThreadPoolExecutor() as pool:
            received = pool.submit(self._transfer.update_weights, build_update_info(tensors))
            self._group.broadcast(list(tensors.values())[:dies_after])
            if dies_after:
                self._group.leave()
            received.result()
        return self._transfer.finish_weight_update()
