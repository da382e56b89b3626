"""A loaded kernel, and the packing of its arguments."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from spoc.protocol import Binary, Dim3, Passing
from spoc_cuda.driver import Driver

_Attribute = cu.CUfunction_attribute


class Function:
    # CUDA only bounds a block's size; it never demands one.
    required_block: Dim3 | None = None

    def __init__(self, driver: Driver, binary: Binary) -> None:
        self._call = driver.call
        self._module = driver.call(cu.cuModuleLoadData, binary.image)
        self.handle = driver.call(cu.cuModuleGetFunction, self._module, binary.symbol.encode())
        self.max_threads_per_block = self._attribute(_Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self.static_shared_bytes = self._attribute(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        self._shared_limit = self._attribute(_Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)

        # The driver copies arguments during the launch call, so one staging area serves every launch.
        formats = ["Q" if p.passing is Passing.POINTER else f"{p.size}s" for p in binary.parameters]
        layout = struct.Struct("=" + "".join(formats))
        offsets = itertools.accumulate((struct.calcsize("=" + f) for f in formats[:-1]), initial=0)
        self._pack_into = layout.pack_into
        self._values = ctypes.create_string_buffer(max(layout.size, 1))
        addresses = [ctypes.addressof(self._values) + offset for offset in offsets]
        self._addresses = (ctypes.c_void_p * len(addresses))(*addresses)
        self._parameters = ctypes.addressof(self._addresses)

    def _attribute(self, key: Any) -> int:
        return int(self._call(cu.cuFuncGetAttribute, key, self.handle))

    def prepare(self, args: Sequence[Any], shared_bytes: int) -> int:
        """Returns the address of the launch's `kernelParams`."""
        if shared_bytes > self._shared_limit:
            key = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(cu.cuFuncSetAttribute, self.handle, key, shared_bytes)
            self._shared_limit = shared_bytes
        if None in args:
            args = [0 if arg is None else arg for arg in args]
        self._pack_into(self._values, 0, *args)
        return self._parameters

    def destroy(self) -> None:
        self._call(cu.cuCtxSynchronize)  # a launch may still be queued
        self._call(cu.cuModuleUnload, self._module)
