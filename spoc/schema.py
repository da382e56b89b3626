"""Turns JSON into a record by its annotations, and says where it does not fit."""

import contextlib
import enum
import functools
import inspect
import types
import typing
from typing import Any

# Far above any real figure, and small enough that sums and plots of such numbers stay finite.
_MAX_NUMBER = 1e100


class SchemaError(Exception):
    pass


def field_of(data: Any, name: str, kind: Any, where: str = "") -> Any:
    place = f"{where}.{name}".lstrip(".")
    if name not in read(dict, data, where):
        raise SchemaError(f"{place} is missing")
    return read(kind, data[name], place)


def read(kind: Any, value: Any, where: str) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else read(parts[0], value, where)
    if origin is tuple:
        kinds = parts[:1] * len(value) if parts[-1] is ... and isinstance(value, list) else parts
        if isinstance(value, list) and len(value) == len(kinds):
            return tuple(
                read(part, item, f"{where}[{at}]") for at, (part, item) in enumerate(zip(kinds, value, strict=True))
            )
    elif kind in (int, float):
        # Only a tuning objective's score can be negative.
        if type(value) in (int, kind) and abs(value) < _MAX_NUMBER and (value >= 0 or where.endswith(".score")):
            return kind(value)
    elif (origin or kind) in (str, bool, dict, list):
        if isinstance(value, origin or kind):
            return value
    elif issubclass(kind, enum.Enum):
        with contextlib.suppress(ValueError):
            return kind(value)
    else:
        return _record(kind, read(dict, value, where), where)
    raise SchemaError(f"{where} cannot be {value!r:.60}")


def _record(kind: Any, data: dict[str, Any], where: str) -> Any:
    hints, parameters = _fields(kind)
    wanted = [name for name, p in parameters.items() if name in data or p.default is p.empty]
    return kind(**{name: field_of(data, name, hints[name], where) for name in wanted})


@functools.cache
def _fields(kind: Any) -> tuple[dict[str, Any], Any]:
    return typing.get_type_hints(kind), inspect.signature(kind).parameters
