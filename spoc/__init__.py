"""Time, profile and tune GPU kernels through one interface on CUDA and OpenCL.

Importing spoc loads no driver and starts nothing.
"""

import importlib.util
from typing import Any

import lazy_loader

from spoc import display

__version__ = "0.1.0"

# The names are in __init__.pyi. Each is loaded on first use, so a program pays only for what it uses.
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name == "enabled":  # which changes, so it is never kept
        return _load("is_enabled")()
    if name in __all__:
        return globals().setdefault(name, _load(name))
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"spoc.{name}"):
        return importlib.import_module(f"spoc.{name}")
    raise AttributeError(f"module 'spoc' has no attribute {name!r}")


def _notebook_html(result: Any) -> str:
    from spoc.report.page import notebook_html

    return notebook_html(result)


display.render_html = _notebook_html
