"""Descriptions of arrays for the copy engine, TMA."""

import ctypes
import functools

from cuda.bindings import driver as cu

from spoc.protocol import TensorLayout
from spoc_cuda.driver import Driver

# Loading as TFLOAT32 rounds, where the tensor cores alone would truncate.
_TYPES = {"float16": ("FLOAT16", 2), "bfloat16": ("BFLOAT16", 2), "float32": ("TFLOAT32", 4)}
_MAP_BYTES = 128


@functools.lru_cache(maxsize=4096)
def encode(driver: Driver, address: int, layout: TensorLayout) -> bytes:
    name, item_bytes = _TYPES[layout.dtype]
    tensor = (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}"),
        len(layout.shape),
        address,
        [cu.cuuint64_t(size) for size in layout.shape],
        [cu.cuuint64_t(stride) for stride in layout.byte_strides],
    )
    traversal = (
        [cu.cuuint32_t(step) for step in layout.steps or [1] * len(layout.shape)],
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{layout.box[0] * item_bytes}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if layout.corners is None:
        made = driver.call(cu.cuTensorMapEncodeTiled, *tensor, [cu.cuuint32_t(size) for size in layout.box], *traversal)
    else:
        made = driver.call(cu.cuTensorMapEncodeIm2col, *tensor, *map(list, layout.corners), *layout.box, *traversal)
    return ctypes.string_at(made.getPtr(), _MAP_BYTES)
