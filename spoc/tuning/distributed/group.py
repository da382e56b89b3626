"""The devices of one kind that tune one problem together."""

import concurrent.futures
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spoc.log import log
from spoc.tuning.background import in_background
from spoc.tuning.description import DeviceDescription
from spoc.tuning.distributed.devices import DeviceEntry
from spoc.tuning.executors.base import Executor, ExecutorSpec
from spoc.tuning.messages import ExecutorLost
from spoc.tuning.records import Progress

_MAX_LOSSES = 3
_CLOSE_TIMEOUT_SECS = 10.0


class DeviceGroup:
    """The `ExecutorPool` of a run on many devices. The dispatcher's thread adds and removes devices during the run."""

    has_one_executor = False

    def __init__(self, device: DeviceDescription, label: str) -> None:
        self.device = device
        self.label = label
        self.unfit: dict[DeviceEntry, str] = {}
        """The devices that cannot run this problem, each with the reason."""
        self._lock = threading.Lock()
        self._neighbours: dict[DeviceEntry, int] = {}
        self._executors: dict[DeviceEntry, Executor] = {}
        self._spec: ExecutorSpec | None = None
        self._ending: BaseException | None = None
        self._losses: Counter[DeviceEntry] = Counter()

    # For the dispatcher.

    @property
    def entries(self) -> list[DeviceEntry]:
        with self._lock:
            return list(self._neighbours)

    def add(self, entry: DeviceEntry, neighbours: int) -> None:
        with self._lock:
            self._neighbours[entry] = neighbours

    def remove(self, entry: DeviceEntry) -> None:
        with self._lock:
            self._neighbours.pop(entry, None)
            if executor := self._executors.pop(entry, None):
                in_background(executor.close)

    def end(self, error: BaseException) -> None:
        """Ends the group's tuning run, by making it raise this error."""
        self._ending = error

    # For the run.

    def is_capturing(self, stream: Any) -> bool:
        return False

    def reserve(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def open(self, spec: ExecutorSpec) -> Iterator[None]:
        spec.workload()  # now, so that an error in it is the problem's, and not each device's
        self._spec = spec
        try:
            yield
        finally:
            with self._lock:
                executors = list(self._executors.values())
                self._executors = {}
                self._spec = None
            concurrent.futures.wait([in_background(executor.close) for executor in executors], _CLOSE_TIMEOUT_SECS)

    def executors(self) -> Sequence[Executor]:
        with self._lock:
            if self._ending:
                raise self._ending
            for entry, neighbours in self._neighbours.items():
                if entry not in self._executors and self._spec:
                    self._executors[entry] = entry.open_executor(self._spec, neighbours)
            return list(self._executors.values())

    def discard(self, executor: Executor, error: BaseException) -> None:
        with self._lock:
            entry = next((entry for entry, its_executor in self._executors.items() if its_executor is executor), None)
        if entry:
            reason = str(error) or repr(error)
            log(f"Lost the executor on {entry.name}. {reason}")
            # The Dask worker may have died, or the fault may be brief. So the device is tried a few times.
            self._losses[entry] += 1
            if not isinstance(error, ExecutorLost) or self._losses[entry] >= _MAX_LOSSES:
                self.unfit = self.unfit | {entry: reason}
            self.remove(entry)
