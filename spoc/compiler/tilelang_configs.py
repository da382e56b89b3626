"""Turns compile options into what the installed TileLang takes. Its keys change from release to release."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from spoc.compiler.pass_keys import PassConfigKey as Key, layout_formats
from spoc.errors import UnavailableError


def _installed() -> tuple[str, dict[str, str]]:
    """TileLang's version, and the type of each key that it takes."""
    try:
        tilelang = importlib.import_module("tilelang")
    except ImportError:
        remedy = f"Run: {sys.executable} -m pip install tilelang"
        raise UnavailableError("to_tilelang() needs TileLang, which is not installed.", remedy) from None
    configs = tilelang.tvm.transform.PassContext.list_configs()
    return tilelang.__version__, {str(name): str(about["type"]) for name, about in configs.items()}


def to_tilelang(config: Mapping[Key, Any]) -> tuple[dict[str, Any], dict[Key, str]]:
    """Its `pass_configs`, and why each other key was left out."""
    version, types = _installed()
    values = {key: value for key, value in config.items() if value is not None}
    if values.pop(Key.TL_DISABLE_FAST_MATH, False):
        values[Key.TL_ENABLE_FAST_MATH] = False
    if Key.TL_LAYOUT_VISUALIZATION_FORMATS in values:
        formats = layout_formats(values[Key.TL_LAYOUT_VISUALIZATION_FORMATS])
        values[Key.TL_LAYOUT_VISUALIZATION_FORMATS] = ",".join(formats).replace("text", "txt")

    configs: dict[str, Any] = {}
    left_out: dict[Key, str] = {}
    for key, value in values.items():
        name = next((name for name in (key.value, key.replace("tir.", "tirx.")) if name in types), None)
        if name is None:
            left_out[key] = f"TileLang {version} has no such key"
        elif key is Key.TIR_ADD_LOWER_PASS:
            left_out[key] = "spoc's passes take source text, and TileLang's take its intermediate code"
        elif not types[name].endswith("Config"):
            configs[name] = value
        elif value:  # a record of settings, whose defaults leave the pass on
            configs[name] = {}
        else:
            left_out[key] = f"TileLang {version} cannot switch this pass off"
    return configs, left_out
