"""A device on another machine."""

from typing import Any, NoReturn

from spoc.device import Device
from spoc.errors import UnsupportedError
from spoc.protocol import DeviceInfo


class RemoteDevice(Device):
    """Enough to describe problems for it and to key their results. Nothing can run on it from here."""

    def __init__(self, backend: str, info: DeviceInfo, key: str) -> None:
        super().__init__(backend, -1, info)
        self.key = key

    def _open(self) -> NoReturn:
        raise UnsupportedError(
            f"This was tuned on a worker's {self.name}, and this process has no such device. Import an export "
            "on a machine that has one, or pass result.best.params to compile_kernel."
        )

    @property
    def _compiler(self) -> Any:
        self._open()

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteDevice, (self.backend, self.info, self.key)
