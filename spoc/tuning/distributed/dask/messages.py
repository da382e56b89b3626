"""What travels between the caller and a Dask worker. It is pickled here, so Dask's scheduler never loads it."""

import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from spoc.compiler.source import Source
from spoc.tuning.description import DeviceDescription


class DeviceRequest(NamedTuple):
    """Which device a Dask worker should offer, unless its own `$SPOC_DEVICE` names one."""

    name: str | None = None
    """A device's id or a backend's name, as for `get_device`."""
    key: str | None = None
    """The `DeviceDescription.key` to prefer, among the devices that the name can mean."""


class DeviceReply(NamedTuple):
    """The device that a Dask worker offers, and what it shares with the other Dask workers of its machine."""

    device: DeviceDescription
    machine: str
    cores: frozenset[int]


def pack(value: object, number_of: Callable[[Source], int]) -> bytes:
    """Pickles a value with a number in place of each kernel source. Sources are large, so each is sent only once."""

    class Pickler(pickle.Pickler):
        """Writes a number in place of each kernel source."""

        def persistent_id(self, part: Any) -> int | None:
            return number_of(part) if isinstance(part, Source) else None

    Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


def unpack(data: bytes, sources: Mapping[int, Source]) -> Any:
    class Unpickler(pickle.Unpickler):
        """Puts each kernel source back in place of its number."""

        def persistent_load(self, number: int) -> Source:
            return sources[number]

    return Unpickler(io.BytesIO(data)).load()
