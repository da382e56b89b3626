"""Finds the operations: each folder here that has a DEFINITION."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from spoc.checks import whole_number
from spoc.errors import ArgumentError
from spoc.memory.dtypes import device_dtype
from spoc.ops.core.calling import check_dtype
from spoc.ops.core.case import Case, Definition
from spoc.ops.core.problem import check_can_tune, problem_of
from spoc.protocol import DeviceInfo
from spoc.tuning.description import DeviceDescription
from spoc.tuning.problems.spec import ProblemSpec


@functools.cache
def definitions() -> dict[str, Definition]:
    folders = (found.name for found in pkgutil.iter_modules(sys.modules["spoc.ops"].__path__) if found.ispkg)
    modules = [importlib.import_module(f"spoc.ops.{folder}") for folder in folders]
    return {str(module.DEFINITION.name): module.DEFINITION for module in modules if hasattr(module, "DEFINITION")}


def find_definition(name: Any) -> Definition | None:
    """By the operation's name or its function's, in any letter case."""
    wanted = name.strip().lower().replace("-", "_").replace(" ", "_") if isinstance(name, str) else None
    known = definitions().values()
    return next((d for d in known if wanted in (d.name, d.name.replace("_", ""), d.function.__name__)), None)


def sizes_from(operation: Definition, words: list[str] | None) -> list[int]:
    """From a command line. With none, the usual ones."""
    try:
        sizes = [int(word) for word in words] if words else list(operation.usual_shape)
    except ValueError:
        sizes = []
    if len(sizes) not in operation.ranks:
        raise ArgumentError(
            f"{operation.name} takes whole numbers, as {operation.input_shape}, and got: {' '.join(words or ())}"
        )
    return sizes


def case_for(info: DeviceInfo, operation: Any, input_shape: Any, dtype: Any) -> Case:
    definition = find_definition(operation)
    if definition is None:
        raise ArgumentError(f"operation must be one of {', '.join(definitions())}, not {operation!r}.")
    sizes = input_shape.tolist() if isinstance(input_shape, np.ndarray) else input_shape
    if not isinstance(sizes, Sequence) or isinstance(sizes, str) or len(sizes) not in definition.ranks:
        raise ArgumentError(f"For {definition.name}, input_shape is {definition.input_shape}, not {input_shape!r}.")
    names = [*["each size"] * len(sizes), *definition.size_names][-len(sizes) :]
    shape = tuple(whole_number(names[at], size, int(at not in definition.may_be_zero)) for at, size in enumerate(sizes))
    return definition.case_for(shape, check_dtype(definition.name, info, device_dtype(dtype)))


def problem_for(device: DeviceDescription, operation: Any, input_shape: Any, dtype: Any = "float32") -> ProblemSpec:
    case = case_for(device.info, operation, input_shape, dtype)
    check_can_tune(device.info, case)
    return problem_of(device, case)
