"""NVTX ranges, which Nsight's tools show."""

import ctypes
import os
import sys
from collections.abc import Callable

_LIBRARY = "libnvtx3interop.so.1"


def range_markers() -> tuple[Callable[[bytes], object], Callable[[], object]] | None:
    from_pip = (os.path.join(folder, "nvidia", "cu13", "lib", _LIBRARY) for folder in map(str, sys.path))
    try:
        library = ctypes.CDLL(next(filter(os.path.exists, from_pip), _LIBRARY))
    except OSError:
        return None
    return library.nvtxRangePushA, library.nvtxRangePop
