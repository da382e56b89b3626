"""The workers at one device. A crew compiles candidates ahead, and times them one at a time."""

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
from spoc.tuning.device_lock import Turns
from spoc.tuning.executors.process import Killed, Worker
from spoc.tuning.messages import Failure, Lost, Rules, Timed, Workload
from spoc.tuning.records import TrialStatus, params_key

_MOST_COMPILERS = 12
# After these a worker's memory cannot be trusted.
_SPOILING = (TrialStatus.CRASHED, TrialStatus.OUT_OF_BOUNDS)


def usable_cores() -> frozenset[int]:
    return frozenset(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


class _Post:
    """A place for a worker, filled again after it dies."""

    def __init__(self, crew: "KernelCrew") -> None:
        self._crew = crew
        self.worker: Worker | None = None
        self.is_busy = False
        self._workload: Workload | None = None

    def start(self) -> Worker:
        with self._crew.hiring:
            self._crew.refuse_if_closed()
            if self.worker is None or not self.worker.is_alive:
                if self.worker:
                    self.worker.stop()
                self.worker, self._workload = (
                    Worker(self._crew.device, self._crew.cache_dir, self._crew.is_pooled),
                    None,
                )
            return self.worker

    def set_up(self) -> Worker:
        worker, workload = self.start(), self._crew.workload()
        if self._workload is not workload:
            try:
                worker.call("set_up", workload)
            except Failure as failure:
                raise TuningError(f"A worker could not set the problem up. {failure.message}") from None
            self._workload = workload
        return worker

    def call(self, get_worker: Callable[[], Worker], name: str, *args: Any) -> Any:
        # A batch system that ends a job kills its processes in any order, so the first such death blames nobody.
        with contextlib.suppress(Killed):
            return self._call_once(get_worker(), name, *args)
        return self._call_once(get_worker(), name, *args)

    def _call_once(self, worker: Worker, name: str, *args: Any) -> Any:
        try:
            return worker.call(name, *args)
        except Failure as failure:
            if failure.status in _SPOILING:
                worker.stop()
            self._crew.refuse_if_closed()
            raise

    def run(self, name: str, *args: Any) -> Any:
        result = self.call(self.set_up, name, *args)
        if isinstance(result, Timed) and result.reference is not None:
            self._workload = self._crew.adopt_reference(result)
            return result._replace(reference=None)
        return result


class KernelCrew:
    """For kernels: several workers compile, and one other runs.

    `neighbours` crews share this process's cores. One that `is_pooled` with others locks the hardware for each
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
        self.hiring, self.is_closed, self.is_pooled = threading.Lock(), False, is_pooled
        is_cpu = device.info.kind is DeviceKind.CPU
        cores = len(usable_cores()) // neighbours
        self.size = int(max(min(cores - (not is_cpu), _MOST_COMPILERS, candidates), 1))
        self.lookahead, self.compiles_while_timing = max(self.size, 1 if is_cpu else 2), not is_cpu
        self._make_workload, self._workload_lock = make_workload, threading.Lock()
        self._workload: Workload | None = None
        self._turn = Turns(device, self.refuse_if_closed).take if is_pooled else contextlib.nullcontext
        self._posts = [_Post(self) for _ in range(self.size)]
        self._idle: queue.LifoQueue[_Post] = queue.LifoQueue()
        for post in self._posts:
            self._idle.put(post)
        self._runner = _Post(self)
        self._prepared: dict[str, Any] = {}
        self._stops = 0

    def refuse_if_closed(self) -> None:
        if self.is_closed:
            raise Lost("Tuning has ended.")

    def workload(self) -> Workload:
        with self._workload_lock:
            if self._workload is None:
                self._workload = self._make_workload()
            return self._workload

    def adopt_reference(self, timed: Timed) -> Workload:
        self._workload = attrs.evolve(self.workload(), expected=timed.reference)
        return self._workload

    def get_ready(self) -> None:
        with self._turn():
            for post in self._posts:
                post.start()
            self._runner.set_up()

    def prepare(self, key: str, candidate: Any, rules: Rules) -> None:
        stops = self._stops
        with contextlib.nullcontext() if self.compiles_while_timing else self._turn():
            post = self._idle.get()
            post.is_busy = True
            try:
                if stops != self._stops:
                    raise Failure(TrialStatus.COMPILE_ERROR, "The search ended first.")
                self._prepared[key] = self._prepare_at(post, candidate, rules)
            finally:
                post.is_busy = False
                self._idle.put(post)

    def _prepare_at(self, post: _Post, candidate: Any, rules: Rules) -> Any:
        try:
            return post.call(post.start, "compile", candidate)
        except Failure as failure:
            prefix = "" if failure.status is TrialStatus.COMPILE_ERROR else "The compiler crashed or hung. "
            raise Failure(TrialStatus.COMPILE_ERROR, prefix + failure.message) from None

    def stop_compiling(self) -> None:
        self._stops += 1
        for post in self._posts:
            if post.worker and post.is_busy:
                post.worker.stop()

    def trial(self, key: str, rules: Rules) -> Timed:
        with self._turn():
            timed: Timed = self._runner.run("trial", self._prepared[key], rules)
        return timed

    def final(self, keys: Sequence[str], rules: Rules, budget_ms: float, fewest_rounds: int) -> list[Measurement]:
        prepared = [self._prepared[key] for key in keys]
        with self._turn():
            measurements: list[Measurement] = self._runner.run("final", prepared, rules, budget_ms, fewest_rounds)
        return measurements

    def close(self) -> None:
        with self.hiring:
            self.is_closed = True
            workers = [post.worker for post in (*self._posts, self._runner) if post.worker]
        for worker in workers:
            worker.kill()  # all first, since each takes a while to let go of its device
        for worker in workers:
            worker.stop()


class CallableCrew(KernelCrew):
    """For functions: what one builds cannot travel, so the worker that builds a candidate also times it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.compiles_while_timing = False  # building runs the candidate once
        self.lookahead = 2 * self.size  # so that fewer workers idle while the slowest builds
        self._builders: dict[str, _Post] = {}
        self._runner = self._posts[0]

    def get_ready(self) -> None:
        with self._turn():
            for post in self._posts:
                post.start()

    def _prepare_at(self, post: _Post, candidate: Any, rules: Rules) -> Any:
        post.run("build", candidate, rules)
        self._builders[params_key(candidate)] = post
        return candidate

    def trial(self, key: str, rules: Rules) -> Timed:
        self._runner = self._builders[key]
        return super().trial(key, rules)


def crew_class(is_callable: bool) -> type[KernelCrew]:
    return CallableCrew if is_callable else KernelCrew
