"""The workers of one tuning run. A crew compiles candidates ahead, and times them one at a time."""

import concurrent.futures
import os
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import attrs

from spoc.bench.measurement import Measurement
from spoc.device import Device
from spoc.errors import TuningError
from spoc.protocol import DeviceKind
from spoc.tuning.process import Worker
from spoc.tuning.records import TrialStatus, params_key
from spoc.tuning.runner import Failure, Rules, Timed
from spoc.tuning.workload import Workload

_MOST_COMPILERS = 12
# After these a worker's memory cannot be trusted.
_SPOILING = (TrialStatus.CRASHED, TrialStatus.OUT_OF_BOUNDS)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Post:
    """A place for a worker, filled again after it dies."""

    def __init__(self, crew: "Crew") -> None:
        self._crew = crew
        self.worker: Worker | None = None
        self.is_busy = False
        self._workload: Workload | None = None

    def start(self) -> Worker:
        with self._crew.hiring:
            if self._crew.is_closed:
                raise Failure(TrialStatus.CRASHED, "Tuning has ended.")
            if self.worker is None or not self.worker.is_alive:
                if self.worker:
                    self.worker.stop()
                self.worker, self._workload = Worker(self._crew.device, self._crew.cache_dir), None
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

    def run(self, name: str, *args: Any) -> Any:
        worker = self.set_up()
        try:
            result = worker.call(name, *args)
        except Failure as failure:
            if failure.status in _SPOILING:
                worker.stop()
            raise
        if isinstance(result, Timed) and result.reference is not None:
            self._workload = self._crew.adopt_reference(result)
        return result


class Crew:
    """For kernels: several workers compile, and one other runs."""

    def __init__(
        self, device: Device, cache_dir: Path, make_workload: Callable[[], Workload], candidates: float
    ) -> None:
        self.device, self.cache_dir = device, cache_dir
        self.hiring, self.is_closed = threading.Lock(), False
        is_cpu = device.info.kind is DeviceKind.CPU
        self.size = int(max(min(_cores() - (not is_cpu), _MOST_COMPILERS, candidates), 1))
        self.lookahead, self.compiles_while_timing = self.size, not is_cpu
        self._make_workload, self._workload_lock = make_workload, threading.Lock()
        self._workload: Workload | None = None
        self._threads = concurrent.futures.ThreadPoolExecutor(self.size, "spoc tuning")
        self._posts = [_Post(self) for _ in range(self.size)]
        self._idle: queue.LifoQueue[_Post] = queue.LifoQueue()
        for post in self._posts:
            self._idle.put(post)
        self._runner = _Post(self)

    def workload(self) -> Workload:
        with self._workload_lock:
            if self._workload is None:
                self._workload = self._make_workload()
            return self._workload

    def adopt_reference(self, timed: Timed) -> Workload:
        self._workload = attrs.evolve(self.workload(), expected=timed.reference)
        return self._workload

    def prepare(self, candidate: Any, rules: Rules) -> Future[Any]:
        def at_an_idle_post() -> Any:
            post = self._idle.get()
            post.is_busy = True
            try:
                return self._prepare_at(post, candidate, rules)
            finally:
                post.is_busy = False
                self._idle.put(post)

        return self._threads.submit(at_an_idle_post)

    def _prepare_at(self, post: _Post, candidate: Any, rules: Rules) -> Any:
        try:
            return post.start().call("compile", candidate)
        except Failure as failure:
            prefix = "" if failure.status is TrialStatus.COMPILE_ERROR else "The compiler crashed or hung. "
            raise Failure(TrialStatus.COMPILE_ERROR, prefix + failure.message) from None

    def stop_compiling(self) -> None:
        """Ends work in progress, which would disturb the finals."""
        for post in self._posts:
            if post.worker and post.is_busy:
                post.worker.stop()

    def get_ready(self) -> None:
        self._runner.set_up()

    def trial(self, prepared: Any, rules: Rules) -> Timed:
        timed: Timed = self._runner.run("trial", prepared, rules)
        return timed

    def final(self, prepared: Sequence[Any], rules: Rules, budget_ms: float, fewest_rounds: int) -> list[Measurement]:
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
        self._threads.shutdown(cancel_futures=True)


class CallableCrew(Crew):
    """For functions: what one builds cannot travel, so the worker that builds a candidate also times it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.compiles_while_timing = False  # building runs the candidate once
        self.lookahead = 2 * self.size  # so that fewer workers idle while the slowest builds
        self._builders: dict[str, _Post] = {}
        self._runner = self._posts[0]

    def _prepare_at(self, post: _Post, candidate: Any, rules: Rules) -> Any:
        post.run("build", candidate, rules)
        self._builders[params_key(candidate)] = post
        return candidate

    def get_ready(self) -> None:
        pass

    def trial(self, prepared: Any, rules: Rules) -> Timed:
        self._runner = self._builders[params_key(prepared)]
        return super().trial(prepared, rules)
