"""Tells which library an array belongs to, without importing any: one that is not loaded has no arrays."""

import sys
from typing import Any


def _is_instance(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch_tensor(value: Any) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_cupy_array(value: Any) -> bool:
    return _is_instance(value, "cupy", "ndarray")


def is_pyopencl_array(value: Any) -> bool:
    return _is_instance(value, "pyopencl.array", "Array")
