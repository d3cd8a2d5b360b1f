"""Pinning host memory, against a stand-in for CUDA's runtime. The GPU tier meets the real one."""

import gc
import mmap
import os
import threading
from contextlib import contextmanager

import pytest
import torch

from rollout_fleet.client.trainer import host_memory
from rollout_fleet.client.trainer.host_memory import allocate_pinned

OUT_OF_MEMORY = 2


class Runtime:
    """As in CUDA, each thread has its own current device and its own last error."""

    def __init__(self):
        self.thread = threading.local()
        self.error = 0
        self.calls = []

    @contextmanager
    def device(self, device):
        self.thread.device = device
        yield
        del self.thread.device

    def cudaHostRegister(self, address, length, flags):
        self.thread.last_error = self.error
        self.calls.append(("pin", address, getattr(self.thread, "device", "cuda:0")))
        assert address % mmap.PAGESIZE == length % mmap.PAGESIZE == 0
        return self.error

    def cudaHostUnregister(self, address):
        self.calls.append(("unpin", address, getattr(self.thread, "device", "cuda:0")))


@pytest.fixture
def cuda(monkeypatch):
    runtime = Runtime()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch.cuda, "device", runtime.device)
    host_memory._warn_once.cache_clear()
    return runtime


def test_memory_stays_pinned_while_any_view_of_it_lives_and_no_other_gpu_is_touched(cuda):
    array = allocate_pinned(2**20 + 5, "cuda:3")
    address, view = array.ctypes.data, torch.frombuffer(array[8:], dtype=torch.uint8)
    del array
    assert cuda.calls == [("pin", address, "cuda:3")]

    del view
    gc.collect()
    assert cuda.calls[1:] == [("unpin", address, "cuda:3")]


def test_a_refusal_gives_ordinary_memory_and_leaves_no_error_for_the_trainers_next_kernel(cuda, caplog):
    cuda.error = OUT_OF_MEMORY

    assert [len(allocate_pinned(2**20, "cuda:0")) for _ in range(2)] == [2**20] * 2
    assert [call for call, *_ in cuda.calls] == ["pin", "pin"]
    assert not hasattr(cuda.thread, "last_error")
    assert caplog.text.count("could not pin") == 1


def test_a_forked_child_does_not_call_cuda_when_it_frees_the_memory(cuda, monkeypatch):
    array, parent = allocate_pinned(2**20, "cuda:0"), os.getpid()

    with monkeypatch.context() as child:
        child.setattr(os, "getpid", lambda: parent + 1)
        del array

    assert [call for call, *_ in cuda.calls] == ["pin"]
