"""Which element types may cross to a device."""

from typing import Any

import numpy as np

from spoc.errors import ArgumentTypeError

_REMEDY = "Use bool, an integer type, float16, bfloat16, float32, float64, or a struct of these."


def device_dtype(dtype: Any) -> np.dtype[Any]:
    """The dtype in the machine's byte order. Also takes the name "bfloat16"."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        import ml_dtypes

        dtype = ml_dtypes.bfloat16
    try:
        resolved: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentTypeError(f"{dtype!r} is not a dtype. {_REMEDY}") from None
    if dtype is None or resolved.subdtype or not _is_plain(resolved):
        raise ArgumentTypeError(f"A device cannot hold elements of type {dtype!s}. {_REMEDY}")
    return resolved if resolved.isnative else resolved.newbyteorder("=")


def _is_plain(dtype: np.dtype[Any]) -> bool:
    if dtype.names:
        return all(_is_plain(dtype[name].base) for name in dtype.names)
    return dtype.char in "?bBhHiIlLqQefdFD" or dtype.name == "bfloat16"


def is_floating(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name == "bfloat16"
