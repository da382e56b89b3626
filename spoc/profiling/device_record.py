"""What saved results say of the device that they came from."""

from attrs import frozen

from spoc.discovery import candidates_for
from spoc.errors import SpocError
from spoc.protocol import DeviceInfo


@frozen(kw_only=True)
class DeviceRecord:
    """A device as saved results describe it."""

    id: str
    name: str = "unknown"
    platform: str = ""
    driver: str = ""
    architecture: str = ""
    compute_units: int = 0

    def __str__(self) -> str:
        return f"{self.id} ({self.name}, {self.platform})" if self.platform else self.id

    @property
    def model(self) -> tuple[str, str, int]:
        """Equal for devices whose times should compare."""
        return self.name, self.platform, self.compute_units


def record_of(info: DeviceInfo) -> DeviceRecord:
    return DeviceRecord(
        id=info.id,
        name=info.name,
        platform=info.platform,
        driver=info.driver,
        architecture=info.architecture,
        compute_units=info.compute_units,
    )


def describe_device(device_id: str) -> DeviceRecord:
    try:
        return record_of(candidates_for(device_id)[0].info)
    except SpocError:
        return DeviceRecord(id=device_id)
