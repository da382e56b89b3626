"""The executors that serve one tuning run."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from spoc.device import Device, is_capturing
from spoc.tuning.description import DeviceDescription, describe
from spoc.tuning.device_lock import exclusive_use
from spoc.tuning.executors.base import Executor, ExecutorSpec
from spoc.tuning.executors.local import local_executor
from spoc.tuning.records import Progress


class ExecutorPool(Protocol):
    """The executors of one run, which may come and go. Their devices are of one kind, so their times compare."""

    device: DeviceDescription
    has_one_executor: bool
    """Whether there is exactly one, for the whole run."""

    def is_capturing(self, stream: Any) -> bool:
        """Whether the caller is capturing a graph on the device, during which nothing may be tuned."""

    def reserve(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        """Keeps other runs off the device, unless its executors do so themselves."""

    def open(self, spec: ExecutorSpec) -> contextlib.AbstractContextManager[None]:
        """Opens the executors for a `with` block, and closes them after it."""

    def executors(self) -> Sequence[Executor]:
        """The executors that are available now. It raises if the run cannot go on."""

    def discard(self, executor: Executor, error: BaseException) -> None:
        """Removes an executor that has failed. It raises the error if no other can take its place."""


class LocalPool:
    """The `ExecutorPool` of a tuner's own device: one executor, in this process."""

    has_one_executor = True

    def __init__(self, device: Device, cache_dir: Path) -> None:
        self.device = describe(device)
        self._device = device
        self._cache_dir = cache_dir
        self._executors: list[Executor] = []

    def is_capturing(self, stream: Any) -> bool:
        return is_capturing(self._device, stream)

    def reserve(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        return exclusive_use(self._device, report)

    @contextlib.contextmanager
    def open(self, spec: ExecutorSpec) -> Iterator[None]:
        with contextlib.closing(local_executor(self._device, self._cache_dir, spec)) as executor:
            self._executors = [executor]
            yield

    def executors(self) -> Sequence[Executor]:
        return self._executors

    def discard(self, executor: Executor, error: BaseException) -> None:
        raise error
