"""Device, pinned and managed memory. They share one address space, so a region is its address."""

import contextlib
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from spoc.errors import OutOfMemoryError
from spoc_cuda.driver import Driver


class Memory:
    """The `MEMORY` at a CUDA address, with the function that frees it."""

    def __init__(self, address: int, free: Callable[[], Any]) -> None:
        self._address = address
        self.free = free

    def region(self, offset: int, num_bytes: int) -> int:
        return self._address + offset

    expose = region


class HostMemory(Memory):
    """Pinned or managed memory, which the host reaches at the same address."""

    is_always_on_host = True

    def on_host(self, offset: int, num_bytes: int) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(self._address + offset)


def allocate(driver: Driver, num_bytes: int) -> Memory:
    address = int(driver.call_despite_capture(cu.cuMemAlloc, num_bytes))
    return Memory(address, lambda: driver.call(cu.cuMemFree, address))


def allocate_pinned(driver: Driver, num_bytes: int) -> HostMemory:
    address = int(driver.call_despite_capture(cu.cuMemHostAlloc, num_bytes, cu.CU_MEMHOSTALLOC_PORTABLE))
    return HostMemory(address, lambda: driver.call(cu.cuMemFreeHost, address))


def allocate_managed(driver: Driver, num_bytes: int) -> HostMemory:
    # The driver would accept more than is free, and then page so heavily that the GPU can hang.
    if num_bytes > driver.call(lambda: cu.cuMemGetInfo()[:2]):
        raise OutOfMemoryError("The GPU has too little free memory for this unified buffer. Use a smaller size.")
    attach = cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL
    address = int(driver.call_despite_capture(cu.cuMemAllocManaged, num_bytes, attach))
    return HostMemory(address, lambda: driver.call(cu.cuMemFree, address))
