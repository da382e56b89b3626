"""Device memory. Shared virtual memory where there is any, since its pointers can start at any byte."""

from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from spoc.errors import UnsupportedError
from spoc_opencl.driver import Driver


class _Span:
    """Lets NumPy describe device addresses to pyopencl. The host never reads them."""

    def __init__(self, address: int, num_bytes: int) -> None:
        self.__array_interface__ = {
            "version": 3,
            "shape": (num_bytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


class SharedVirtualMemory:
    def __init__(self, driver: Driver, num_bytes: int) -> None:
        self._allocation = cl.SVMAllocation(driver.context, num_bytes, 0, cl.svm_mem_flags.READ_WRITE)

    def region(self, offset: int, num_bytes: int) -> Any:
        return cl.SVM(np.asarray(_Span(self._allocation.svm_ptr + offset, num_bytes)))

    expose = region

    def free(self) -> None:
        self._allocation.release()


class BufferRegion(NamedTuple):
    buffer: Any
    offset: int


class BufferMemory:
    def __init__(self, driver: Driver, num_bytes: int) -> None:
        self._buffer = cl.Buffer(driver.context, cl.mem_flags.READ_WRITE, num_bytes)
        self._alignment = driver.device.mem_base_addr_align // 8

    def region(self, offset: int, num_bytes: int) -> BufferRegion:
        return BufferRegion(self._buffer, offset)

    def expose(self, offset: int, num_bytes: int) -> Any:
        if offset % self._alignment:
            raise UnsupportedError(
                "This driver has no shared virtual memory, so pyopencl can only be given a view that starts "
                f"on a multiple of {self._alignment} bytes, not at byte {offset}. Pass the whole buffer."
            )
        return self._buffer.get_sub_region(offset, num_bytes) if offset else self._buffer

    def free(self) -> None:
        self._buffer.release()
