"""Checks a stored winner against other data, in a worker, without timing anything."""

import threading
from collections.abc import Sequence
from pathlib import Path

from spoc.device import Device
from spoc.errors import ArgumentError
from spoc.tuning.executors.process import WorkerProcess
from spoc.tuning.messages import TrialFailed, TrialOptions, Workload
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Params

_IDLE_SECS = 30.0


class WinnerVerifier:
    """Its worker stays for a while, since starting one takes far longer than a check."""

    def __init__(self, device: Device, cache_dir: Path, timeout_secs: float) -> None:
        self._device, self._cache_dir = device, cache_dir
        self._options = TrialOptions(warmups=0, samples=0, timeout_secs=timeout_secs)
        self._lock = threading.RLock()
        self._worker: WorkerProcess | None = None
        self._dismissal: threading.Timer | None = None

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool:
        """With no reference, the first candidate serves as one."""
        with self._lock:
            if self._dismissal:
                self._dismissal.cancel()
            has_passed = False
            try:
                plans = [problem._tunable.candidate(self._device, params) for params in candidates]
                if self._worker is None or not self._worker.is_alive:
                    self.close()
                    self._worker = WorkerProcess(self._device, self._cache_dir)
                self._worker.call("check", workload, plans, self._options)
                has_passed = True
            except (TrialFailed, ArgumentError):
                pass
            finally:
                if not has_passed:  # it may have written anywhere, or still be running
                    self.close()
            if has_passed:
                self._dismissal = threading.Timer(_IDLE_SECS, self.close)
                self._dismissal.daemon = True
                self._dismissal.start()
            return has_passed

    def close(self) -> None:
        with self._lock:
            if self._dismissal:
                self._dismissal.cancel()
            if self._worker:
                self._worker.stop()
            self._worker = self._dismissal = None
