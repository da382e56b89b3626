"""Hypothesis strategies for data that crosses to a device."""

import math
from typing import Any

import numpy as np
from hypothesis import strategies as st
from numpy.typing import NDArray

from spoc.memory.dtypes import device_dtype

_NAMES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64"),
)


def device_dtypes() -> st.SearchStrategy[np.dtype[Any]]:
    """Numeric types that any device can hold."""
    return st.sampled_from(_NAMES).map(device_dtype)


@st.composite
def host_arrays(draw: st.DrawFn, max_side: int = 9) -> NDArray[Any]:
    """Arrays of random bits, NaNs included: any rank, order, stride, byte order, alignment or emptiness."""
    dtype = draw(device_dtypes())
    if dtype.kind != "V" and draw(st.booleans()):
        dtype = dtype.newbyteorder()
    shape = draw(st.lists(st.integers(0, max_side), max_size=3))
    misalignment = draw(st.integers(0, 1))
    bits = np.random.default_rng(draw(st.integers(0, 2**32))).bytes(math.prod(shape) * dtype.itemsize + misalignment)
    array: NDArray[Any] = np.frombuffer(bits if draw(st.booleans()) else bytearray(bits), np.uint8)
    array = array[misalignment:].view(dtype).reshape(shape).transpose(draw(st.permutations(range(len(shape)))))
    index: Any = (*(slice(None, None, draw(st.sampled_from([1, 1, 2, -1]))) for _ in shape), ...)
    return np.asarray(array[index])
