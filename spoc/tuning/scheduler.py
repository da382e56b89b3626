"""A run's executors, which come and go. Calls to them run in the background, so none holds up another."""

import concurrent.futures
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from spoc.device import Device
from spoc.errors import SpocError, TuningError
from spoc.tuning.background import in_background
from spoc.tuning.executors.base import Executor
from spoc.tuning.executors.pool import Crews
from spoc.tuning.messages import TrialFailed, TrialOptions, TrialTiming
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Params, TrialStatus, format_params, params_key

T = TypeVar("T")

_POLL_SECS = 0.05


class Lane:
    """One executor, and what it has been given."""

    def __init__(self, executor: Executor, readying: Future[None]) -> None:
        self.executor, self.readying = executor, readying
        self.prepared: dict[str, Future[None]] = {}
        self.last_timed, self.has_reference = -math.inf, False

    @property
    def is_ready(self) -> bool:
        return self.readying.done() and self.readying.exception() is None


class Lanes:
    def __init__(
        self,
        problem: Problem,
        device: Device,
        executors: Crews,
        options: Callable[[Lane], TrialOptions],
        first_ok: Params | None,
    ) -> None:
        self._problem, self._device, self._executors, self._options = problem, device, executors, options
        self._first_ok = first_ok
        self.is_solo = executors.is_solo
        self.present: list[Lane] = []
        self.changed = threading.Event()
        """Set when a call ends."""
        self._started, self._refreshed = math.inf, time.monotonic()

    @property
    def secs_at_work(self) -> float:
        """Since the first trial began, without the time in which no executor was there."""
        return max(time.monotonic() - self._started, 0)

    @property
    def lacks_reference(self) -> bool:
        """With no expected values, the first candidate that runs supplies them, and there can be only one first."""
        return not self._problem._tunable.is_verified and self._first_ok is None

    def refresh(self, *, hire: bool = True) -> None:
        self.changed.clear()
        now = time.monotonic()
        if not any(lane.is_ready or lane.prepared for lane in self.present):
            self._started += now - self._refreshed
        self._refreshed = now
        for lane in self.present:
            if lane.readying.done() and (error := lane.readying.exception()):
                self.dismiss(lane, error)
        known = {lane.executor: lane for lane in self.present}
        self.present = [
            known.get(executor) or Lane(executor, self._start(executor.get_ready))
            for executor in self._executors.present()
            if hire or executor in known
        ]

    def dismiss(self, lane: Lane, error: BaseException) -> None:
        self._executors.dismiss(lane.executor, error)
        self.present = [other for other in self.present if other is not lane]
        self.changed.set()

    def wait(self) -> None:
        self.changed.wait(_POLL_SECS)

    def _start(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future = in_background(function, *args)
        future.add_done_callback(lambda _: self.changed.set())
        return future

    def prepare(self, lane: Lane, params: Params) -> Future[None]:
        key = params_key(params)
        if key not in lane.prepared:
            try:
                candidate = self._problem._tunable.candidate(self._device, params)
                lane.prepared[key] = self._start(lane.executor.prepare, key, candidate, self._options(lane))
            except SpocError as error:
                lane.prepared[key] = Future()
                lane.prepared[key].set_exception(TrialFailed(TrialStatus.LAUNCH_ERROR, str(error)))
                self.changed.set()
        return lane.prepared[key]

    def abandon(self, lane: Lane, candidates: Sequence[Params]) -> None:
        for params in candidates:
            del lane.prepared[params_key(params)]
        if candidates:
            lane.readying = self._start(lane.executor.stop_compiling)

    def start_trial(self, lane: Lane, params: Params) -> Future[TrialTiming | TrialFailed]:
        self._started = min(self._started, time.monotonic())
        options = self._options(lane)
        return self._start_step(lane, [params], lambda: self.trial(lane, params, options))

    def trial(self, lane: Lane, params: Params, options: TrialOptions) -> TrialTiming | TrialFailed:
        """It blocks, so it is for the background."""
        try:
            lane.prepared[params_key(params)].result()
            timed = lane.executor.trial(params_key(params), options)
        except TrialFailed as failure:
            return failure
        lane.last_timed, lane.has_reference = time.monotonic(), True
        if self._first_ok is None:
            self._first_ok = params
        return timed

    def _start_step(self, lane: Lane, candidates: Sequence[Params], step: Callable[[], T]) -> Future[T]:
        """A executor that joins, or that resumes a run, must compare with the same candidate as the others did."""
        reference = None if self._problem._tunable.is_verified or lane.has_reference else self._first_ok
        needed = [self.prepare(lane, params) for params in ([] if reference is None else [reference])]
        needed += [self.prepare(lane, params) for params in candidates]
        options = self._options(lane)

        def run() -> T:
            concurrent.futures.wait(needed)
            outcome = None if reference is None else self.trial(lane, reference, options)
            if isinstance(outcome, TrialFailed) and not self.is_solo:
                raise TuningError(f"{format_params(reference or {})} worked before, and fails here. {outcome.message}")
            return step()

        return self._start(run)

    def on_one(
        self, candidates: Sequence[Params], step: Callable[[Lane], T], announce: Callable[[Lane], None] = lambda _: None
    ) -> T:
        """Runs a step at a single device, with these candidates compiled. If that is lost, another starts over."""
        keys = set(map(params_key, candidates))
        while True:
            self.refresh(hire=not any(lane.is_ready for lane in self.present))
            if not (ready := [lane for lane in self.present if lane.is_ready]):
                self.wait()
                continue
            lane = max(ready, key=lambda lane: len(keys & lane.prepared.keys()))
            announce(lane)
            future = self._start_step(lane, candidates, functools.partial(step, lane))
            while not future.done() and lane in self.present:
                self.wait()
                self.refresh(hire=False)
            if future.done():
                error = future.exception()
                if error is None or isinstance(error, TrialFailed):
                    return future.result()
                self.dismiss(lane, error)
