"""Host memory that a GPU can copy into while the trainer's thread goes on."""

import functools
import logging
import mmap
import os
import weakref
from typing import Any

import numpy as np

from rollout_fleet.runtime import threads
from rollout_fleet.tensors.dtypes import Bits

log = logging.getLogger("rollout_fleet")

_MIN_PINNED_BYTES = 2**18
"""Pinning takes a system call and whole pages, which a smaller tensor does not repay."""
_FOR_ALL_DEVICES = 1
"""The flag cudaHostRegisterPortable, which pins the memory for every GPU."""


def is_worth_pinning(tensor: Any, nbytes: int) -> bool:
    return bool(tensor.is_cuda) and nbytes >= _MIN_PINNED_BYTES


def allocate_pinned(nbytes: int, device: Any) -> Bits:
    """Returns memory that is pinned until it is freed. If CUDA refuses that, copies into it are only slower.

    torch's own pinned allocator would round each size up to a power of two, and never give memory back.
    """
    # CUDA pins whole pages, so these must be shared with nothing else.
    length = nbytes + -nbytes % mmap.PAGESIZE
    block = np.empty(length + mmap.PAGESIZE, np.uint8)
    start = -block.ctypes.data % mmap.PAGESIZE
    address = block.ctypes.data + start
    # CUDA keeps a failure with the thread that met it, and torch would raise it at that thread's next kernel.
    with threads.pool(1, "rollout-fleet-pin") as other_thread:
        error = other_thread.submit(_pin, address, length, device).result()
    if error:
        _warn_once(error)
    else:
        weakref.finalize(block, _unpin, address, device, os.getpid()).atexit = False
    return block[start : start + nbytes]


def _pin(address: int, length: int, device: Any) -> int:
    """Pins the memory, and returns CUDA's error code, which is 0 on success."""
    import torch

    with torch.cuda.device(device):  # a thread starts on GPU 0, where the call would make a context
        return int(torch.cuda.cudart().cudaHostRegister(address, length, _FOR_ALL_DEVICES))


def _unpin(address: int, device: Any, pinning_process: int) -> None:
    """Unpins the memory, on whichever thread frees it. A forked child has pinned nothing, and has no CUDA."""
    import torch

    if os.getpid() == pinning_process:
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


@functools.cache
def _warn_once(error: int) -> None:
    log.warning("CUDA could not pin host memory (error %d), so weights leave the GPU more slowly.", error)
