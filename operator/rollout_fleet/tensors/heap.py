"""Gives the system back what work on tensors has freed, by avoiding the heap or by trimming glibc's."""

import ctypes
import mmap
import platform

import numpy as np

from rollout_fleet.tensors.dtypes import Bits

_M_ARENA_MAX = -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def allocate_pages(nbytes: int) -> Bits:
    """Returns bytes outside the heap, which go back to the system as soon as they are freed."""
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE), np.uint8)


def trim_heap() -> None:
    """Returns freed pages to the kernel, or else a process would keep the most that it ever used."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def share_one_heap() -> None:
    """Has all threads allocate from one heap. `trim_heap` leaves up to 16 MiB at the end of each other."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
