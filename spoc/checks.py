"""The checks of arguments that every layer shares."""

import math
import numbers
import operator
from typing import Any

from spoc.errors import ArgumentError, ArgumentTypeError


def whole_number(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise ArgumentTypeError(f"{name} must be a whole number, not {value!r}.")
    number = operator.index(value)
    if number < minimum:
        raise ArgumentError(f"{name} must be at least {minimum}, not {number}.")
    return number


def real_number(name: str, value: Any, *, allow_zero: bool = True, allow_infinity: bool = False) -> float:
    """A number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentTypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if math.isnan(number) or (math.isinf(number) and not allow_infinity):
        raise ArgumentError(f"{name} must be a finite number, not {value!r}.")
    if number < 0 or (number == 0 and not allow_zero):
        raise ArgumentError(f"{name} must be {'0 or more' if allow_zero else 'more than 0'}, not {value!r}.")
    return number


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise ArgumentTypeError(
            f"{name} must be a function, not {type(value).__name__}. Pass the function itself, "
            "such as `lambda: kernel(...)`, and not the result of calling it."
        )
