"""The workers at one device. A executor compiles candidates ahead, and times them one at a time."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from spoc.bench.measurement import Measurement
from spoc.device import Device
from spoc.errors import TuningError
from spoc.protocol import DeviceKind
from spoc.tuning.device_lock import SharedDeviceLock
from spoc.tuning.executors.process import WorkerKilled, WorkerProcess
from spoc.tuning.messages import ExecutorLost, TrialFailed, TrialOptions, TrialTiming, Workload
from spoc.tuning.records import TrialStatus, params_key

_MAX_COMPILERS = 12
# After these a worker's memory cannot be trusted.
_CORRUPTING = (TrialStatus.CRASHED, TrialStatus.OUT_OF_BOUNDS)


def usable_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


class _WorkerSlot:
    """A place for a worker, filled again after it dies."""

    def __init__(self, executor: "KernelExecutor") -> None:
        self._executor = executor
        self.worker: WorkerProcess | None = None
        self.is_busy = False
        self._workload: Workload | None = None

    def start(self) -> WorkerProcess:
        with self._executor.starting:
            self._executor.refuse_if_closed()
            if self.worker is None or not self.worker.is_alive:
                if self.worker:
                    self.worker.stop()
                self.worker, self._workload = (
                    WorkerProcess(self._executor.device, self._executor.cache_dir, self._executor.is_pooled),
                    None,
                )
            return self.worker

    def set_up(self) -> WorkerProcess:
        worker, workload = self.start(), self._executor.workload()
        if self._workload is not workload:
            try:
                worker.call("set_up", workload)
            except TrialFailed as failure:
                raise TuningError(f"A worker could not set the problem up. {failure.message}") from None
            self._workload = workload
        return worker

    def call(self, get_worker: Callable[[], WorkerProcess], name: str, *args: Any) -> Any:
        # A batch system that ends a job kills its processes in any order, so the first such death blames nobody.
        with contextlib.suppress(WorkerKilled):
            return self._call_once(get_worker(), name, *args)
        return self._call_once(get_worker(), name, *args)

    def _call_once(self, worker: WorkerProcess, name: str, *args: Any) -> Any:
        try:
            return worker.call(name, *args)
        except TrialFailed as failure:
            if failure.status in _CORRUPTING:
                worker.stop()
            self._executor.refuse_if_closed()
            raise

    def run(self, name: str, *args: Any) -> Any:
        result = self.call(self.set_up, name, *args)
        if isinstance(result, TrialTiming) and result.reference is not None:
            self._workload = self._executor.adopt_reference(result)
            return result._replace(reference=None)
        return result


class KernelExecutor:
    """For kernels: several workers compile, and one other runs.

    `neighbours` executors share this process's cores. One that `is_pooled` with others locks the hardware for each
    step; otherwise its caller holds that lock.
    """

    def __init__(
        self,
        device: Device,
        cache_dir: Path,
        make_workload: Callable[[], Workload],
        candidates: float,
        neighbours: int = 1,
        is_pooled: bool = False,
    ) -> None:
        self.device, self.cache_dir, self.name = device, cache_dir, device.id
        self.starting, self.is_closed, self.is_pooled = threading.Lock(), False, is_pooled
        is_cpu = device.info.kind is DeviceKind.CPU
        cores = len(usable_cores()) // neighbours
        self.size = int(max(min(cores - (not is_cpu), _MAX_COMPILERS, candidates), 1))
        self.lookahead, self.compiles_while_timing = max(self.size, 1 if is_cpu else 2), not is_cpu
        self._make_workload, self._workload_lock = make_workload, threading.Lock()
        self._workload: Workload | None = None
        self._turn = SharedDeviceLock(device, self.refuse_if_closed).take if is_pooled else contextlib.nullcontext
        self._slots = [_WorkerSlot(self) for _ in range(self.size)]
        self._idle: queue.LifoQueue[_WorkerSlot] = queue.LifoQueue()
        for slot in self._slots:
            self._idle.put(slot)
        self._timing_slot = _WorkerSlot(self)
        self._prepared: dict[str, Any] = {}
        self._stops = 0

    def refuse_if_closed(self) -> None:
        if self.is_closed:
            raise ExecutorLost("Tuning has ended.")

    def workload(self) -> Workload:
        with self._workload_lock:
            if self._workload is None:
                self._workload = self._make_workload()
            return self._workload

    def adopt_reference(self, timed: TrialTiming) -> Workload:
        self._workload = attrs.evolve(self.workload(), expected=timed.reference)
        return self._workload

    def get_ready(self) -> None:
        with self._turn():
            for slot in self._slots:
                slot.start()
            self._timing_slot.set_up()

    def prepare(self, key: str, candidate: Any, options: TrialOptions) -> None:
        stops = self._stops
        with contextlib.nullcontext() if self.compiles_while_timing else self._turn():
            slot = self._idle.get()
            slot.is_busy = True
            try:
                if stops != self._stops:
                    raise TrialFailed(TrialStatus.COMPILE_ERROR, "The search ended first.")
                self._prepared[key] = self._prepare_at(slot, candidate, options)
            finally:
                slot.is_busy = False
                self._idle.put(slot)

    def _prepare_at(self, slot: _WorkerSlot, candidate: Any, options: TrialOptions) -> Any:
        try:
            return slot.call(slot.start, "compile", candidate)
        except TrialFailed as failure:
            prefix = "" if failure.status is TrialStatus.COMPILE_ERROR else "The compiler crashed or hung. "
            raise TrialFailed(TrialStatus.COMPILE_ERROR, prefix + failure.message) from None

    def stop_compiling(self) -> None:
        self._stops += 1
        for slot in self._slots:
            if slot.worker and slot.is_busy:
                slot.worker.stop()

    def trial(self, key: str, options: TrialOptions) -> TrialTiming:
        with self._turn():
            timed: TrialTiming = self._timing_slot.run("trial", self._prepared[key], options)
        return timed

    def final(
        self, keys: Sequence[str], options: TrialOptions, budget_ms: float, fewest_rounds: int
    ) -> list[Measurement]:
        prepared = [self._prepared[key] for key in keys]
        with self._turn():
            measurements: list[Measurement] = self._timing_slot.run(
                "final", prepared, options, budget_ms, fewest_rounds
            )
        return measurements

    def close(self) -> None:
        with self.starting:
            self.is_closed = True
            workers = [slot.worker for slot in (*self._slots, self._timing_slot) if slot.worker]
        for worker in workers:
            worker.kill()  # all first, since each takes a while to let go of its device
        for worker in workers:
            worker.stop()


class FunctionExecutor(KernelExecutor):
    """For functions: what one builds cannot travel, so the worker that builds a candidate also times it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.compiles_while_timing = False  # building runs the candidate once
        self.lookahead = 2 * self.size  # so that fewer workers idle while the slowest builds
        self._builders: dict[str, _WorkerSlot] = {}
        self._timing_slot = self._slots[0]

    def get_ready(self) -> None:
        with self._turn():
            for slot in self._slots:
                slot.start()

    def _prepare_at(self, slot: _WorkerSlot, candidate: Any, options: TrialOptions) -> Any:
        slot.run("build", candidate, options)
        self._builders[params_key(candidate)] = slot
        return candidate

    def trial(self, key: str, options: TrialOptions) -> TrialTiming:
        self._timing_slot = self._builders[key]
        return super().trial(key, options)


def executor_class(is_callable: bool) -> type[KernelExecutor]:
    return FunctionExecutor if is_callable else KernelExecutor
