"""Tells which library an array belongs to, without importing any: one that is not loaded has no arrays."""

from sys import modules
from typing import Any

# Each is written out, since a launch with such an array asks several times.


def is_torch_tensor(value: Any) -> bool:
    return isinstance(value, getattr(modules.get("torch"), "Tensor", ()))


def is_cupy_array(value: Any) -> bool:
    return isinstance(value, getattr(modules.get("cupy"), "ndarray", ()))


def is_pyopencl_array(value: Any) -> bool:
    return isinstance(value, getattr(modules.get("pyopencl.array"), "Array", ()))
