"""A loaded kernel, and the packing of its arguments."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from spoc.abilities import Launcher, plain_format
from spoc.protocol import Binary, Dim3, Passing, TensorLayout
from spoc_cuda.driver import Driver
from spoc_cuda.tensor_map import encode

_Attribute = cu.CUfunction_attribute


class Function:
    """The `FUNCTION` of a kernel in a loaded CUDA module."""

    # CUDA only bounds a block's size; it never demands one.
    required_block: Dim3 | None = None

    def __init__(self, driver: Driver, binary: Binary) -> None:
        self._driver = driver
        self._call = driver.call
        self._module = driver.call_despite_capture(cu.cuModuleLoadData, binary.image)
        self._handle = driver.call_despite_capture(cu.cuModuleGetFunction, self._module, binary.symbol.encode())
        self.max_threads_per_block = self._attribute(_Attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)
        self.static_shared_bytes = self._attribute(_Attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        self._shared_limit = self._attribute(_Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)

        # The driver copies arguments during the launch call, so one staging area serves every launch.
        as_bytes = ["Q" if p.passing is Passing.POINTER else f"{p.size}s" for p in binary.parameters]
        as_numbers = [plain_format(p) or format for p, format in zip(binary.parameters, as_bytes, strict=True)]
        self._pack_bytes, self._pack_numbers = (
            struct.Struct("=" + "".join(f)).pack_into for f in (as_bytes, as_numbers)
        )
        *offsets, size = itertools.accumulate((struct.calcsize("=" + format) for format in as_bytes), initial=0)
        self._values = ctypes.create_string_buffer(max(size, 1))
        self._addresses = (ctypes.c_void_p * len(offsets))(*(ctypes.addressof(self._values) + at for at in offsets))
        self._pointers = [at for at, format in enumerate(as_bytes) if format == "Q"]

    def _attribute(self, key: Any) -> int:
        return int(self._call(cu.cuFuncGetAttribute, key, self._handle))

    def _allow_shared(self, shared_bytes: int) -> None:
        if shared_bytes > self._shared_limit:
            key = _Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call(cu.cuFuncSetAttribute, self._handle, key, shared_bytes)
            self._shared_limit = shared_bytes

    def _with_nulls(self, args: Sequence[Any]) -> list[Any]:
        return [0 if arg is None and at in self._pointers else arg for at, arg in enumerate(args)]

    def launch(self, stream: Any, grid: Dim3, block: Dim3, shared_bytes: int, args: Sequence[Any]) -> None:
        self._allow_shared(shared_bytes)
        self._pack_bytes(self._values, 0, *self._with_nulls(args))
        self._call(
            cu.cuLaunchKernel,
            self._handle,
            *grid,
            *block,
            shared_bytes,
            stream,
            ctypes.addressof(self._addresses),
            0,
        )

    def launcher(self, grid: Dim3, block: Dim3, shared_bytes: int) -> Launcher:
        self._allow_shared(shared_bytes)
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared_bytes
        pack = self._pack_numbers
        staging = memoryview(self._values)
        start = cu.cuLaunchKernelEx
        handle = self._handle
        addresses = ctypes.addressof(self._addresses)
        configured_for = None

        def launch(queue: Any, values: Sequence[Any]) -> None:
            nonlocal configured_for
            try:
                pack(staging, 0, *values)
            except struct.error:
                pack(staging, 0, *self._with_nulls(values))
            if queue.stream is not configured_for:
                config.hStream = configured_for = queue.stream
            # Asking for the current context costs more than failing in the rare wrong one.
            if start(config, handle, addresses, 0)[0]:
                self._call(start, config, handle, addresses, 0)

        return launch

    def tensor_map(self, address: int, layout: TensorLayout) -> bytes:
        return encode(self._driver, address, layout)

    def destroy(self) -> None:
        self._call(cu.cuCtxSynchronize)  # a launch may still be queued
        self._call(cu.cuModuleUnload, self._module)
