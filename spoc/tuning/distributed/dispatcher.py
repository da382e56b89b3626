"""Tunes several problems on each kind of available device.

A free device takes the next problem, since a search learns most when it runs one trial at a time. When no problem is
left, the device joins the smallest group that is tuning on its kind.
"""

import concurrent.futures
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from typing import Generic, NamedTuple, TypeVar

from attrs import define

from spoc.errors import SpocError, SpocWarning, TuningError, UnavailableError
from spoc.log import log
from spoc.text import printable
from spoc.tuning.background import in_background
from spoc.tuning.description import DeviceDescription
from spoc.tuning.distributed import devices
from spoc.tuning.distributed.devices import DeviceEntry, DeviceSource
from spoc.tuning.distributed.group import DeviceGroup
from spoc.tuning.result import TuningResult

Task = TypeVar("Task")

_POLL_SECS = 0.05
_END_TIMEOUT_SECS = 3.0


class TaskResult(NamedTuple, Generic[Task]):
    """How one task ended on one kind of device."""

    task: Task
    label: str
    device: DeviceDescription
    result: TuningResult | SpocError


@define(eq=False)
class _Kind(Generic[Task]):
    """One kind of device, and the tasks that it has not begun."""

    label: str
    device: DeviceDescription
    pending: deque[Task]
    last_seen: float


@define(eq=False)
class _Job(Generic[Task]):
    """A task that a group of devices is tuning, on a thread of its own."""

    task: Task
    kind: _Kind[Task]
    group: DeviceGroup
    tuning: Future[TuningResult]


class Dispatcher(Generic[Task]):
    """Gives each task, such as a suite's row, to a group of devices of each kind. `tune` does one task."""

    def __init__(
        self,
        source: DeviceSource,
        tasks: Sequence[Task],
        tune: Callable[[Task, DeviceGroup], TuningResult],
    ) -> None:
        self._source = source
        self._tasks = tasks
        self._tune = tune
        self._kinds: dict[str, _Kind[Task]] = {}
        self._jobs: list[_Job[Task]] = []
        self._changed = threading.Event()
        self.left_out: dict[str, str] = {}

    @property
    def total(self) -> int:
        """How many results there will be. It rises when another kind of device joins."""
        return len(self._tasks) * len(self._kinds)

    def results(self) -> Generator[TaskResult[Task], None, None]:
        """Yields a result for each task and kind of device, as they end.

        Closing the iterator ends those still running.
        """
        try:
            while True:
                self._changed.clear()
                entries = self._source.entries()
                self._update_devices(entries)
                yield from self._finished()
                yield from self._give_up(entries)
                busy = {entry for job in self._jobs for entry in job.group.entries}
                for entry in entries:
                    if entry not in busy:
                        self._place(entry, entries)
                if not self._jobs and not any(kind.pending for kind in self._kinds.values()):
                    return
                self._changed.wait(_POLL_SECS)
        finally:
            for job in self._jobs:
                job.group.end(TuningError("Tuning was interrupted."))
            concurrent.futures.wait([job.tuning for job in self._jobs], _END_TIMEOUT_SECS)

    def _update_devices(self, entries: Sequence[DeviceEntry]) -> None:
        now = time.monotonic()
        present = set(entries)
        for entry in entries:
            if entry.device.key not in self._kinds:
                self._kinds[entry.device.key] = _Kind(self._label(entry.device), entry.device, deque(self._tasks), now)
            self._kinds[entry.device.key].last_seen = now
        for name, reason in self._source.left_out().items():
            self.leave_out(name, reason)
        for job in self._jobs:
            for entry in set(job.group.entries) - present:
                job.group.remove(entry)
                self.left_out[entry.name] = "It left the cluster, and its candidates went to other Dask workers."

    def leave_out(self, name: str, reason: str) -> None:
        if name not in self.left_out:
            self.left_out[name] = reason
            log(f"Left out {name}. {reason}")
            warnings.warn(printable(f"{name} was left out. {reason}"), SpocWarning, stacklevel=2)

    def _label(self, device: DeviceDescription) -> str:
        info = device.info
        taken = {kind.label for kind in self._kinds.values()}
        labels = [f"{info.name} ({device.backend})", f"{info.name} ({info.platform}, driver {info.driver})"]
        labels.append(f"{labels[-1]} #{len(taken) + 1}")
        return next(label for label in labels if label not in taken)

    def _finished(self) -> Iterator[TaskResult[Task]]:
        for job in [job for job in self._jobs if job.tuning.done()]:
            self._jobs.remove(job)
            try:
                result: TuningResult | SpocError = job.tuning.result()
            except SpocError as error:
                result = error
            else:
                for entry, reason in job.group.unfit.items():
                    self.leave_out(entry.name, reason)
            yield TaskResult(job.task, job.kind.label, job.kind.device, result)

    def _give_up(self, entries: Sequence[DeviceEntry]) -> Iterator[TaskResult[Task]]:
        """Fails the tasks that no device can run, and those of a kind whose devices have all been lost."""
        for key, kind in self._kinds.items():
            jobs = [job for job in self._jobs if job.kind is kind]
            theirs = {entry for entry in entries if entry.device.key == key}
            for job in jobs:
                if theirs and theirs <= job.group.unfit.keys():
                    reasons = "".join(f"\n- {entry.name}: {reason}" for entry, reason in job.group.unfit.items())
                    job.group.end(TuningError(f"No {kind.label} can run this problem.{reasons}"))
            if time.monotonic() - kind.last_seen > devices.JOIN_TIMEOUT_SECS and not theirs:
                error = UnavailableError(
                    f"Every Dask worker with {kind.label} was lost, and none came in {devices.JOIN_TIMEOUT_SECS:g} s.",
                    "The finished trials are stored. Start the Dask workers again, and the same call resumes.",
                )
                for job in jobs:
                    job.group.end(error)
                while kind.pending:
                    yield TaskResult(kind.pending.popleft(), kind.label, kind.device, error)

    def _place(self, entry: DeviceEntry, entries: Sequence[DeviceEntry]) -> None:
        """Gives a free device the next task, or adds it to a running one, unless it would disturb another's times."""
        kind = self._kinds[entry.device.key]
        in_the_way = [job for job in self._jobs if any(map(entry.disturbs, job.group.entries))]
        of_its_kind = sorted((job for job in self._jobs if job.kind is kind), key=lambda job: len(job.group.entries))
        # A problem that lost its last device comes before a new one.
        if kind.pending and not in_the_way and all(job.group.entries for job in of_its_kind):
            task = kind.pending.popleft()
            group = DeviceGroup(kind.device, kind.label)
            group.add(entry, entry.neighbours(entries))
            self._jobs.append(_Job(task, kind, group, tuning := in_background(self._tune, task, group)))
            tuning.add_done_callback(lambda _: self._changed.set())
        elif groups := [job.group for job in of_its_kind if in_the_way in ([], [job]) and entry not in job.group.unfit]:
            groups[0].add(entry, entry.neighbours(entries))
