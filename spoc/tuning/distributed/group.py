"""The identical devices that tune one problem together. The dispatcher changes them while the contest runs."""

import concurrent.futures
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from spoc.device import Device
from spoc.tuning.background import in_background
from spoc.tuning.config import FIRST_TIMEOUT_SECS, TuningConfig
from spoc.tuning.distributed.devices import DeviceEntry
from spoc.tuning.executors.base import Executor, ExecutorSpec
from spoc.tuning.executors.pool import Crews
from spoc.tuning.messages import ExecutorLost, TrialOptions, TrialTiming, Workload
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Params, Progress
from spoc.tuning.scheduler import Lanes

_MAX_LOSSES = 3
_CLOSE_TIMEOUT_SECS = 10.0


class DeviceGroup:
    """A `Venue`, and its contest's `Crews`."""

    is_solo = False

    def __init__(self, device: Device, label: str, config: TuningConfig) -> None:
        self.device, self.label, self._config = device, label, config
        self._lock = threading.Lock()
        self._neighbours: dict[DeviceEntry, int] = {}
        self._executors: dict[DeviceEntry, Executor] = {}
        self._spec: ExecutorSpec | None = None
        self._ending: BaseException | None = None
        self._losses: Counter[DeviceEntry] = Counter()
        self.unfit: dict[DeviceEntry, str] = {}
        """Those that cannot serve this problem, each with the reason."""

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
        """Makes its contest raise."""
        self._ending = error

    def present(self) -> Sequence[Executor]:
        with self._lock:
            if self._ending:
                raise self._ending
            for entry, neighbours in self._neighbours.items():
                if entry not in self._executors and self._spec:
                    self._executors[entry] = entry.open_executor(self._spec, neighbours)
            return list(self._executors.values())

    def dismiss(self, executor: Executor, error: BaseException) -> None:
        with self._lock:
            entry = next((entry for entry, its_executor in self._executors.items() if its_executor is executor), None)
        if entry:
            # A lapse may be a death that the scheduler has not yet noticed, or may pass.
            self._losses[entry] += 1
            if not isinstance(error, ExecutorLost) or self._losses[entry] >= _MAX_LOSSES:
                self.unfit = self.unfit | {entry: str(error) or repr(error)}
            self.remove(entry)

    @contextlib.contextmanager
    def executors(self, problem: Problem, workload: Callable[[], Workload], candidates: float) -> Iterator[Crews]:
        self._spec = ExecutorSpec(workload=workload(), is_callable=problem._tunable.is_callable, candidates=candidates)
        try:
            yield self
        finally:
            with self._lock:
                executors, self._executors, self._spec = self._executors, {}, None
            concurrent.futures.wait(
                [in_background(executor.close) for executor in executors.values()], _CLOSE_TIMEOUT_SECS
            )

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool:
        options = TrialOptions(warmups=0, samples=1, timeout_secs=self._config.trial_timeout_secs or FIRST_TIMEOUT_SECS)
        with self.executors(problem, lambda: workload, len(candidates)) as executors:
            lanes = Lanes(problem, self.device, executors, lambda _: options, None)
            outcomes = lanes.on_one(candidates, lambda lane: [lanes.trial(lane, c, options) for c in candidates])
        return all(isinstance(outcome, TrialTiming) for outcome in outcomes)

    def is_capturing(self, stream: Any) -> bool:
        return False

    def occupy(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
