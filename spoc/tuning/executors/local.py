"""The executors of this machine's devices. They compile candidates ahead, and time them one at a time."""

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
from spoc.tuning.executors.base import Executor, ExecutorSpec
from spoc.tuning.executors.process import WorkerKilled, WorkerProcess
from spoc.tuning.messages import ExecutorLost, TrialFailed, TrialOptions, TrialTiming, Workload
from spoc.tuning.records import TrialStatus, params_key

_MAX_COMPILERS = 12
# After these a worker's memory cannot be trusted.
_CORRUPTING = (TrialStatus.CRASHED, TrialStatus.OUT_OF_BOUNDS)


def usable_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


class _WorkerSlot:
    """Holds one worker, and starts another in its place after it dies."""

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
                self.worker = self._executor.new_worker()
                self._workload = None
            return self.worker

    def set_up(self) -> WorkerProcess:
        """Returns a running worker that has the current workload."""
        worker = self.start()
        workload = self._executor.workload()
        if self._workload is not workload:
            try:
                worker.call("set_up", workload)
            except TrialFailed as failure:
                raise TuningError(f"A worker could not set the problem up. {failure.message}") from None
            self._workload = workload
        return worker

    def call(self, get_worker: Callable[[], WorkerProcess], name: str, *args: Any) -> Any:
        # A kill from outside is not the candidate's fault, so the call is tried once more. A batch system that ends a
        # job may kill a worker before its parent.
        with contextlib.suppress(WorkerKilled):
            return self._call_once(get_worker(), name, *args)
        return self._call_once(get_worker(), name, *args)

    def _call_once(self, worker: WorkerProcess, name: str, *args: Any) -> Any:
        try:
            return worker.call(name, *args)
        except TrialFailed as failure:
            if failure.status in _CORRUPTING:
                worker.stop(f"was stopped, since a candidate ended in {failure.status}")
            self._executor.refuse_if_closed()
            raise

    def run(self, name: str, *args: Any) -> Any:
        """Runs a command that needs the workload.

        If a trial's outputs became the reference, the executor keeps them.
        """
        result = self.call(self.set_up, name, *args)
        if isinstance(result, TrialTiming) and result.reference is not None:
            self._workload = self._executor.adopt_reference(result)
            return result._replace(reference=None)
        return result


class KernelExecutor:
    """The `Executor` for kernels: several workers compile, and one other checks and times."""

    def __init__(self, device: Device, cache_dir: Path, spec: ExecutorSpec, neighbours: int, is_pooled: bool) -> None:
        self.name = device.id
        self._device = device
        self._cache_dir = cache_dir
        self._spec = spec
        self._is_pooled = is_pooled
        self.starting = threading.Lock()
        """Held while a worker starts, so that none starts after `close`."""
        self._is_closed = False

        is_cpu = device.info.kind is DeviceKind.CPU
        cores = len(usable_cores()) // neighbours
        compilers = int(max(min(cores - (not is_cpu), _MAX_COMPILERS, spec.candidates), 1))
        self.lookahead = max(compilers, 1 if is_cpu else 2)
        self.compiles_while_timing = not is_cpu
        self._slots = [_WorkerSlot(self) for _ in range(compilers)]
        self._idle: queue.LifoQueue[_WorkerSlot] = queue.LifoQueue()
        for slot in self._slots:
            self._idle.put(slot)
        self._timing_slot = _WorkerSlot(self)

        self._hold_device = (
            SharedDeviceLock(device, self.refuse_if_closed).take if is_pooled else contextlib.nullcontext
        )
        self._workload_lock = threading.Lock()
        self._workload: Workload | None = None
        self._prepared: dict[str, Any] = {}
        self._stops = 0

    def new_worker(self) -> WorkerProcess:
        return WorkerProcess(self._device, self._cache_dir, self._is_pooled)

    def refuse_if_closed(self) -> None:
        if self._is_closed:
            raise ExecutorLost("Tuning has ended.")

    def workload(self) -> Workload:
        with self._workload_lock:
            if self._workload is None:
                self._workload = self._spec.workload()
            return self._workload

    def adopt_reference(self, timed: TrialTiming) -> Workload:
        self._workload = attrs.evolve(self.workload(), expected=timed.reference)
        return self._workload

    def get_ready(self) -> None:
        if self._spec.is_check_only:
            return
        with self._hold_device():
            for slot in self._slots:
                slot.start()
            if not self._spec.is_function:
                self._timing_slot.set_up()

    def prepare(self, key: str, plan: Any, options: TrialOptions) -> None:
        stops = self._stops
        with contextlib.nullcontext() if self.compiles_while_timing else self._hold_device():
            slot = self._idle.get()
            slot.is_busy = True
            try:
                if stops != self._stops:
                    raise TrialFailed(TrialStatus.COMPILE_ERROR, "The search ended first.")
                self._prepared[key] = self._prepare_at(slot, plan, options)
            finally:
                slot.is_busy = False
                self._idle.put(slot)

    def _prepare_at(self, slot: _WorkerSlot, plan: Any, options: TrialOptions) -> Any:
        try:
            return slot.call(slot.start, "compile", plan)
        except TrialFailed as failure:
            prefix = "" if failure.status is TrialStatus.COMPILE_ERROR else "The compiler crashed or hung. "
            raise TrialFailed(TrialStatus.COMPILE_ERROR, prefix + failure.message) from None

    def stop_compiling(self) -> None:
        self._stops += 1
        for slot in self._slots:
            if slot.worker and slot.is_busy:
                slot.worker.stop()

    def trial(self, key: str, options: TrialOptions) -> TrialTiming:
        with self._hold_device():
            timed: TrialTiming = self._timing_slot.run("trial", self._prepared[key], options)
        return timed

    def final(self, keys: Sequence[str], options: TrialOptions, budget_ms: float, min_rounds: int) -> list[Measurement]:
        prepared = [self._prepared[key] for key in keys]
        with self._hold_device():
            measurements: list[Measurement] = self._timing_slot.run("final", prepared, options, budget_ms, min_rounds)
        return measurements

    def check(self, plans: Sequence[Any], options: TrialOptions) -> None:
        with self._hold_device():
            self._timing_slot.call(self._timing_slot.start, "check", self._spec.workload(), plans, options)

    def close(self) -> None:
        with self.starting:
            self._is_closed = True
            workers = [slot.worker for slot in (*self._slots, self._timing_slot) if slot.worker]
        for worker in workers:
            worker.kill()  # all are killed before any is waited for, since each takes a while to release its device
        for worker in workers:
            worker.stop()


class FunctionExecutor(KernelExecutor):
    """The `Executor` for functions. What `build` returns cannot be pickled, so one worker both builds and times it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.compiles_while_timing = False  # building runs the candidate once
        self.lookahead = 2 * len(self._slots)  # so that fewer workers idle while the slowest builds
        self._builders: dict[str, _WorkerSlot] = {}
        self._timing_slot = self._slots[0]

    def _prepare_at(self, slot: _WorkerSlot, plan: Any, options: TrialOptions) -> Any:
        slot.run("build", plan, options)
        self._builders[params_key(plan)] = slot
        return plan

    def trial(self, key: str, options: TrialOptions) -> TrialTiming:
        self._timing_slot = self._builders[key]
        return super().trial(key, options)


def local_executor(
    device: Device, cache_dir: Path, spec: ExecutorSpec, neighbours: int = 1, is_pooled: bool = False
) -> Executor:
    """Makes the executor for a device of this machine.

    `neighbours` is how many executors share this process's cores, including this one. If `is_pooled`, the run has other
    executors, and this one locks the hardware for each step. Otherwise its caller holds that lock.
    """
    kind = FunctionExecutor if spec.is_function else KernelExecutor
    return kind(device, cache_dir, spec, neighbours, is_pooled)
