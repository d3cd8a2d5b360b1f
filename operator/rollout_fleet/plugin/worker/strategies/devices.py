"""What a write needs to know of the device that holds the parameters."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import TypeVar

import torch

from rollout_fleet.tensors.dtypes import Bits

T = TypeVar("T")

_MAX_HOST_THREADS = 8
_MIN_BATCHES_PER_THREAD = 8


class Device:
    """Any device. Nothing is staged on it ahead of the pause, and each tensor is written by itself."""

    batch_elements = 2**25
    """The most elements that one launch writes, which bounds the memory that reading them back takes."""
    has_flat_addresses = False
    """Whether a kernel can reach one tensor from the address of another."""
    spare_bytes = 0
    """How much of the device's memory a write may hold while the engine serves."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def aside(self) -> AbstractContextManager[object]:
        """Returns a context whose work neither waits for the engine's steps nor holds them up."""
        return nullcontext()

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a host tensor's values in the host memory from which `upload` is fastest."""
        return tensor

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Does what `upload` does for a tensor in any memory, such as that of a mapped file."""
        # torch reuses pinned memory only once the upload from it has ended.
        return self.upload(self.pin(tensor) if tensor.is_cpu else tensor)

    def read(self, bits: torch.Tensor, indices: Bits) -> Bits:
        """Returns some elements of a flat tensor on the device, in host memory."""
        return bits.index_select(0, torch.from_numpy(indices).to(self._device)).cpu().numpy()

    def differ(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        """Returns a flag for `first_raised`: whether two integer tensors on the device differ anywhere."""
        return (left != right).any()

    def run(self, work: Callable[[T], torch.Tensor], batches: Sequence[T]) -> list[torch.Tensor]:
        """Starts the work on each batch, and returns the results without waiting for them."""
        with torch.inference_mode():
            return [work(batch) for batch in batches]


class Cpu(Device):
    """Nearly every element of a sparse write misses the cache, so several cores wait for memory at once."""

    batch_elements = 2**14
    """A batch is read back while it is still in the core's cache."""
    has_flat_addresses = True

    def read(self, bits: torch.Tensor, indices: Bits) -> Bits:
        return bits.numpy().take(indices)

    def differ(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(bool((left.numpy() != right.numpy()).any()))  # several times faster than torch

    def run(self, work: Callable[[T], torch.Tensor], batches: Sequence[T]) -> list[torch.Tensor]:
        results: dict[int, torch.Tensor] = {}
        waiting = enumerate(batches)  # which the threads share, so that one without a core holds up no other

        @torch.inference_mode()
        def take_batches() -> None:
            for number, batch in waiting:
                results[number] = work(batch)

        threads = min(os.cpu_count() or 1, _MAX_HOST_THREADS, len(batches) // _MIN_BATCHES_PER_THREAD)
        with ThreadPoolExecutor(_MAX_HOST_THREADS) as pool:
            helpers = [pool.submit(take_batches) for _ in range(threads - 1)]
            take_batches()
        for helper in helpers:
            helper.result()
        return [results[number] for number in range(len(batches))]


class Cuda(Device):
    """A GPU. Uploads come from pinned memory, and work beside the engine has a stream of its own."""

    has_flat_addresses = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        # This is asked once, since torch keeps what a write has freed for the next one.
        free_bytes, _ = torch.cuda.mem_get_info(device)
        self.spare_bytes = free_bytes // 2

    def aside(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._stream)

    def pin(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self._device, non_blocking=True)


@cache
def device_of(device: torch.device) -> Device:
    return {"cpu": Cpu, "cuda": Cuda}.get(device.type, Device)(device)


def first_raised(flags: Sequence[tuple[T, torch.Tensor]]) -> T | None:
    """Returns what is paired with the first flag that is true. It waits once for each device."""
    for device in {flag.device for _, flag in flags}:
        its_own = [(subject, flag) for subject, flag in flags if flag.device == device]
        raised = torch.stack([flag for _, flag in its_own]).tolist()
        if any(raised):
            return its_own[raised.index(True)][0]
    return None


@contextmanager
def aside(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keeps this thread's work on these tensors out of the way of the engine's steps."""
    with ExitStack() as contexts:
        for device in {tensor.device for tensor in tensors}:
            contexts.enter_context(device_of(device).aside())
        yield
