"""A device as plain data. Problems and keys need no more, so a caller can tune for a device that it lacks."""

import hashlib
import json

from attrs import frozen

from spoc.compiler.options import flags_of
from spoc.device import Device, compiler_of
from spoc.discovery import candidates_for
from spoc.errors import SpocError, UnsupportedError
from spoc.protocol import DeviceInfo, Flag


@frozen(kw_only=True)
class DeviceDescription:
    """What tuning knows of a device, here or on another machine. Nothing can run on it."""

    backend: str
    info: DeviceInfo
    key: str
    """The store's key for this kind of device: its hardware, driver and compiler.

    Times are compared only between devices with the same key.
    """
    flags: frozenset[Flag]
    """The flags that its compiler supports."""


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data).encode()).hexdigest()[:32]


def describe(device: Device) -> DeviceDescription:
    info = device.info
    compiler = compiler_of(device)
    hardware = [info.platform, info.name, info.architecture, info.compute_units]
    key = digest([device.backend, *hardware, info.driver, compiler.identity])
    return DeviceDescription(backend=device.backend, info=info, key=key, flags=flags_of(compiler))


def find_local(description: DeviceDescription, preferred_id: str | None) -> Device | None:
    """A device of this process that is of the same kind, if there is one."""
    try:
        alike = [device for device in candidates_for(description.backend) if device.name == description.info.name]
        alike.sort(key=lambda device: device.id != preferred_id)
        return next((device for device in alike if describe(device).key == description.key), None)
    except SpocError:
        return None


def require_local(description: DeviceDescription) -> Device:
    """The device on which to load a winner."""
    if device := find_local(description, description.info.id):
        return device
    raise UnsupportedError(
        f"This was tuned on a Dask worker's {description.info.name}, and this process has no such device. Import an "
        "export on a machine that has one, or pass result.best.params to compile_kernel."
    )
