"""Device memory that is shared through a file descriptor."""

import contextlib
import os
from typing import Any

from cuda.bindings import driver as cu

from spoc.errors import ArgumentError, DeviceError, SpocError
from spoc_cuda.driver import Driver
from spoc_cuda.memory import Memory

_DESCRIPTOR = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR


def _properties(driver: Driver) -> Any:
    properties = cu.CUmemAllocationProp()
    properties.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = driver.index
    properties.requestedHandleTypes = _DESCRIPTOR
    return properties


def _whole_pages(driver: Driver, num_bytes: int) -> int:
    smallest = cu.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
    return num_bytes + -num_bytes % int(driver.call(cu.cuMemGetAllocationGranularity, _properties(driver), smallest))


class MappedMemory(Memory):
    """An allocation of CUDA's virtual memory API, mapped into this process. It can be exported."""

    def __init__(self, driver: Driver, allocation: Any, size: int) -> None:
        self._driver = driver
        self._allocation = allocation
        access = cu.CUmemAccessDesc()
        access.location = _properties(driver).location
        access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        with contextlib.ExitStack() as undo:
            undo.callback(driver.call, cu.cuMemRelease, allocation)
            address = driver.call(cu.cuMemAddressReserve, size, 0, 0, 0)
            undo.callback(driver.call, cu.cuMemAddressFree, address, size)
            driver.call(cu.cuMemMap, address, size, 0, allocation, 0)
            undo.callback(driver.call, cu.cuMemUnmap, address, size)
            driver.call(cu.cuMemSetAccess, address, size, [access], 1)
            super().__init__(int(address), undo.pop_all().close)

    def export_fd(self) -> int:
        return int(self._driver.call(cu.cuMemExportToShareableHandle, self._allocation, _DESCRIPTOR, 0))


def allocate_mapped(driver: Driver, num_bytes: int) -> MappedMemory:
    size = _whole_pages(driver, num_bytes)
    return MappedMemory(driver, driver.call(cu.cuMemCreate, size, _properties(driver), 0), size)


def _import_from_cuda(driver: Driver, fd: int, num_bytes: int) -> Memory:
    allocation = driver.call(cu.cuMemImportFromShareableHandle, fd, _DESCRIPTOR)
    return MappedMemory(driver, allocation, _whole_pages(driver, num_bytes))


def _import_from_another_api(driver: Driver, fd: int, num_bytes: int) -> Memory:
    """An opaque descriptor, such as Vulkan exports."""
    handle = cu.CUDA_EXTERNAL_MEMORY_HANDLE_DESC()
    handle.type = cu.CUexternalMemoryHandleType.CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD
    handle.size = num_bytes
    handle.handle.fd = copy = os.dup(fd)  # the driver takes it over
    try:
        external = driver.call(cu.cuImportExternalMemory, handle)
    except SpocError:
        os.close(copy)
        raise
    whole = cu.CUDA_EXTERNAL_MEMORY_BUFFER_DESC()
    whole.size = num_bytes
    with contextlib.ExitStack() as undo:
        undo.callback(driver.call, cu.cuDestroyExternalMemory, external)
        address = driver.call(cu.cuExternalMemoryGetMappedBuffer, external, whole)
        undo.callback(driver.call, cu.cuMemFree, address)
        return Memory(int(address), undo.pop_all().close)


def import_mapped(driver: Driver, fd: int, num_bytes: int) -> Memory:
    try:
        os.fstat(fd)
        try:
            return _import_from_cuda(driver, fd, num_bytes)
        except DeviceError:
            return _import_from_another_api(driver, fd, num_bytes)
    except (DeviceError, OSError) as error:
        raise ArgumentError(
            f"Descriptor {fd} is not {num_bytes} bytes of this GPU's memory. Pass the descriptor that was "
            f"exported, with its whole shape. ({error})"
        ) from None
