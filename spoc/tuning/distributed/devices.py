"""The devices of a run on many, whether they are this machine's or a Dask cluster's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from attrs import frozen

from spoc.protocol import DeviceKind
from spoc.tuning.description import DeviceDescription
from spoc.tuning.executors.base import Executor, ExecutorSpec

# How long to wait for a Dask worker to start, or to start again after it died.
JOIN_TIMEOUT_SECS = 30.0


@frozen(kw_only=True, eq=False)
class DeviceEntry:
    """One available device: where it is, and how to open an executor on it."""

    name: str
    device: DeviceDescription
    """Describes the device, or one of its kind in the caller's process, on which a winner is then loaded."""
    hardware_id: str
    machine: str
    cores: frozenset[int]
    open_executor: Callable[[ExecutorSpec, int], Executor]
    """Its second argument is how many executors share these cores."""

    def disturbs(self, other: "DeviceEntry") -> bool:
        """Whether work on one of the two changes the other's times. A CPU device is also disturbed by compilers."""
        has_cpu = DeviceKind.CPU in (self.device.info.kind, other.device.info.kind)
        return self.machine == other.machine and (has_cpu or self.hardware_id == other.hardware_id)

    def neighbours(self, entries: Sequence["DeviceEntry"]) -> int:
        """How many devices can work at the same time with the same cores, including this one."""
        beside = (other for other in entries if (other.machine, other.cores) == (self.machine, self.cores))
        return 1 + len({other.hardware_id for other in beside if not self.disturbs(other)})


class DeviceSource(Protocol):
    """A set of devices that may change while tuning goes on."""

    def entries(self) -> Sequence[DeviceEntry]:
        """The devices that are available now. It does not block, and raises if the cluster cannot be reached."""

    def left_out(self) -> Mapping[str, str]:
        """The Dask workers that cannot be used, each with the reason."""

    def close(self) -> None: ...
