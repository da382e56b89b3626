"""What a source offers: devices, each with a way to open a executor at it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from attrs import frozen

from spoc.device import Device
from spoc.protocol import DeviceKind
from spoc.tuning.executors.base import Executor, ExecutorSpec

# For a worker to start, or to start again after it died.
JOIN_TIMEOUT_SECS = 30.0


@frozen(kw_only=True, eq=False)
class DeviceEntry:
    name: str
    device: Device
    """To describe problems with: this one, an identical one on the caller's machine, or a stand-in."""
    hardware_id: str
    kind: str
    """The store's key for the device. Only equal kinds pool their times."""
    machine: str
    cores: frozenset[int]
    open_executor: Callable[[ExecutorSpec, int], Executor]
    """Its second argument is how many executors share these cores."""

    def disturbs(self, other: "DeviceEntry") -> bool:
        """A CPU device is also disturbed by the compilers of every other device on its machine."""
        has_cpu = DeviceKind.CPU in (self.device.info.kind, other.device.info.kind)
        return self.machine == other.machine and (has_cpu or self.hardware_id == other.hardware_id)

    def neighbours(self, entries: Sequence["DeviceEntry"]) -> int:
        """Those that work at the same time on the same cores, itself included."""
        beside = (other for other in entries if (other.machine, other.cores) == (self.machine, self.cores))
        return 1 + len({other.hardware_id for other in beside if not self.disturbs(other)})


class DeviceSource(Protocol):
    def entries(self) -> Sequence[DeviceEntry]:
        """Those there now. It does not block, and raises if the source is lost."""

    def left_out(self) -> Mapping[str, str]:
        """The workers that cannot serve, each with the reason."""

    def close(self) -> None: ...
