"""Kernels' symbols as people read them."""

import ctypes
import functools
from typing import Any

own_symbols: set[str] = set()
"""Those that spoc loaded. They go by their bare names, as on other backends."""


@functools.cache
def _cxx_runtime() -> Any:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:
        return None
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


@functools.lru_cache(maxsize=4096)
def demangle(symbol: str) -> str:
    library = _cxx_runtime() if symbol.startswith("_Z") else None
    if library is None:
        return symbol
    if not (address := library.__cxa_demangle(symbol.encode(), None, None, ctypes.byref(ctypes.c_int()))):
        return symbol
    text = ctypes.string_at(address).decode(errors="replace")
    library.free(ctypes.c_void_p(address))
    return text


def _without_parameters(signature: str) -> str:
    depth = 0
    for at in reversed(range(len(signature) if signature.endswith(")") else 0)):
        depth += {")": 1, "(": -1}.get(signature[at], 0)
        if depth == 0:
            return signature[:at].removeprefix("void ")
    return signature


def kernel_name(symbol: str) -> str:
    return _without_parameters(demangle(symbol)) if symbol in own_symbols else demangle(symbol)
