"""What travels between the caller and a Dask worker. It is bytes, so the scheduler never has to load it."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from spoc.compiler.source import Source
from spoc.protocol import DeviceInfo


class DeviceRequest(NamedTuple):
    """Which device a worker should offer, unless its own `$SPOC_DEVICE` says."""

    name: str | None = None
    """As for `get_device`."""
    kind: str | None = None
    """Preferred among the devices that the name can mean."""


class Offer(NamedTuple):
    backend: str
    info: DeviceInfo
    kind: str
    machine: str
    cores: frozenset[int]


def pack(value: object, number_of: Callable[[Source], int]) -> bytes:
    """Sources, which hold their headers, are sent once and then go by number."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> int | None:
            return number_of(part) if isinstance(part, Source) else None

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def unpack(data: bytes, sources: Mapping[int, Source]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Source:
            return sources[number]

    return Unpickler(io.BytesIO(data)).load()
