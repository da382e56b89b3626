"""Where and when results were taken."""

import datetime
import platform
import sys
from collections.abc import Iterable

from attrs import frozen

from spoc.profiling.device_record import DeviceRecord


@frozen(kw_only=True)
class Environment:
    """When results were taken, with which versions of spoc and Python, and on which system and devices."""

    time: str
    spoc: str
    python: str
    system: str
    devices: tuple[DeviceRecord, ...]

    def device(self, device_id: str) -> DeviceRecord:
        return next((device for device in self.devices if device.id == device_id), DeviceRecord(id=device_id))


def this_environment(devices: Iterable[DeviceRecord]) -> Environment:
    return Environment(
        time=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        spoc=sys.modules["spoc"].__version__,
        python=platform.python_version(),
        system=platform.platform(),
        devices=tuple(sorted(set(devices), key=lambda device: device.id)),
    )
