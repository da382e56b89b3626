"""Argument checks and message helpers that every layer shares."""

import math
import numbers
import operator
from collections.abc import Collection, Sequence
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


def format_bytes(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:,.0f} {unit}" if unit == "bytes" else f"{count:,.1f} {unit}"


def format_ms(ms: float) -> str:
    return f"{ms * 1000:.2f} µs" if ms < 1 else f"{ms:,.3f} ms"


def printable(text: object) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def format_table(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> str:
    """Aligned columns; those in `right` to the right. No cell is cut short."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.rjust(widths[at]) if at in right else cell.ljust(widths[at]) for at, cell in enumerate(row)
        ).rstrip()
        for row in cells
    )
