"""Reads a function's outputs, whichever library holds them, and fills them with a marker value (the poison)."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spoc.memory import Buffer, from_dlpack
from spoc.memory.borrowing import device_of
from spoc.memory.dtypes import device_dtype, is_floating
from spoc.memory.libraries import is_torch_tensor
from spoc.memory.raw import fill_bytes


def poison_byte(dtype: np.dtype[Any]) -> int:
    # NaN for every floating type. For integers -1 would be too common an answer.
    return 0xFF if is_floating(dtype) else 0xA5


Outputs = dict[int, NDArray[Any]]


DeviceOutputs = dict[int, Buffer | NDArray[Any]]
"""Outputs, still wherever the candidate left them."""


def outputs_by_position(result: Any) -> Mapping[int, Any]:
    if isinstance(result, Mapping):
        return result
    return {} if result is None else dict(enumerate(result if isinstance(result, tuple | list) else [result]))


def poison(value: Any) -> None:
    if isinstance(value, Buffer):
        fill_bytes(value, poison_byte(value.dtype), value.device.current_stream)
    elif is_torch_tensor(value):
        value.detach().fill_(float("nan") if value.is_floating_point() else 90)
    elif hasattr(value, "fill") and not isinstance(value, np.generic):
        value.fill(float("nan") if value.dtype.kind == "f" else 90)


def outputs_of(result: Any) -> Outputs:
    return {position: to_host(value) for position, value in outputs_by_position(result).items()}


def without_copy(value: Any) -> Buffer | NDArray[Any]:
    if is_torch_tensor(value):
        value = value.detach().contiguous()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "flags") and not value.flags.c_contiguous:
        value = value.copy(order="C")
    if device_of(value):
        return from_dlpack(value)
    is_bfloat_tensor = is_torch_tensor(value) and str(value.dtype) == "torch.bfloat16"
    return np.asarray(value.float().numpy(), device_dtype("bfloat16")) if is_bfloat_tensor else np.asarray(value)


def to_host(value: Any) -> NDArray[Any]:
    """A NumPy array from a buffer, or from another library's array."""
    found = without_copy(value)
    return found.numpy() if isinstance(found, Buffer) else found
