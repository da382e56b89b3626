"""Tunes some problems on each kind of device in a fleet.

A free device takes the next problem, since a search learns most when it runs alone. When none is left, it joins
the smallest team of its kind.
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

from spoc.device import Device
from spoc.errors import SpocError, SpocWarning, TuningError, UnavailableError
from spoc.text import printable
from spoc.tuning.background import in_background
from spoc.tuning.config import TuningConfig
from spoc.tuning.distributed import devices as fleets
from spoc.tuning.distributed.devices import Fleet, Member
from spoc.tuning.distributed.group import Team
from spoc.tuning.result import TuningResult

Task = TypeVar("Task")

_LOOK_AGAIN_SECS = 0.05
_ENDING_SECS = 3.0


class Outcome(NamedTuple, Generic[Task]):
    task: Task
    label: str
    device: Device
    result: TuningResult | SpocError


@define(eq=False)
class _Kind(Generic[Task]):
    label: str
    device: Device
    pending: deque[Task]
    last_seen: float


@define(eq=False)
class _Job(Generic[Task]):
    task: Task
    kind: _Kind[Task]
    team: Team
    tuning: Future[TuningResult]


class Dispatcher(Generic[Task]):
    def __init__(
        self, fleet: Fleet, config: TuningConfig, tasks: Sequence[Task], tune: Callable[[Task, Team], TuningResult]
    ) -> None:
        self._fleet, self._config, self._tasks, self._tune = fleet, config, tasks, tune
        self._kinds: dict[str, _Kind[Task]] = {}
        self._jobs: list[_Job[Task]] = []
        self._changed = threading.Event()
        self.left_out: dict[str, str] = {}

    @property
    def total(self) -> int:
        """It rises when another kind of device joins."""
        return len(self._tasks) * len(self._kinds)

    def outcomes(self) -> Generator[Outcome[Task], None, None]:
        """One for each task and kind, as they end. Close the iterator, to end those still running."""
        try:
            while True:
                self._changed.clear()
                members = self._fleet.members()
                self._take_note(members)
                yield from self._finished()
                yield from self._give_up(members)
                busy = {member for job in self._jobs for member in job.team.members}
                for member in members:
                    if member not in busy:
                        self._place(member, members)
                if not self._jobs and not any(kind.pending for kind in self._kinds.values()):
                    return
                self._changed.wait(_LOOK_AGAIN_SECS)
        finally:
            for job in self._jobs:
                job.team.end(TuningError("Tuning was interrupted."))
            concurrent.futures.wait([job.tuning for job in self._jobs], _ENDING_SECS)

    def _take_note(self, members: Sequence[Member]) -> None:
        now, present = time.monotonic(), set(members)
        for member in members:
            if member.kind not in self._kinds:
                self._kinds[member.kind] = _Kind(self._label(member.device), member.device, deque(self._tasks), now)
            self._kinds[member.kind].last_seen = now
        for name, reason in self._fleet.left_out().items():
            self.leave_out(name, reason)
        for job in self._jobs:
            for member in set(job.team.members) - present:
                job.team.remove(member)
                self.left_out[member.name] = "It left the cluster, and its candidates went to other workers."

    def leave_out(self, name: str, reason: str) -> None:
        if name not in self.left_out:
            self.left_out[name] = reason
            warnings.warn(printable(f"{name} was left out. {reason}"), SpocWarning, stacklevel=2)

    def _label(self, device: Device) -> str:
        info, taken = device.info, {kind.label for kind in self._kinds.values()}
        labels = [f"{info.name} ({device.backend})", f"{info.name} ({info.platform}, driver {info.driver})"]
        labels.append(f"{labels[-1]} #{len(taken) + 1}")
        return next(label for label in labels if label not in taken)

    def _finished(self) -> Iterator[Outcome[Task]]:
        for job in [job for job in self._jobs if job.tuning.done()]:
            self._jobs.remove(job)
            try:
                result: TuningResult | SpocError = job.tuning.result()
            except SpocError as error:
                result = error
            else:
                for member, reason in job.team.unfit.items():
                    self.leave_out(member.name, reason)
            yield Outcome(job.task, job.kind.label, job.kind.device, result)

    def _give_up(self, members: Sequence[Member]) -> Iterator[Outcome[Task]]:
        for key, kind in self._kinds.items():
            jobs = [job for job in self._jobs if job.kind is kind]
            theirs = {member for member in members if member.kind == key}
            for job in jobs:
                if theirs and theirs <= job.team.unfit.keys():
                    reasons = "".join(f"\n- {member.name}: {reason}" for member, reason in job.team.unfit.items())
                    job.team.end(TuningError(f"No {kind.label} can run this problem.{reasons}"))
            if time.monotonic() - kind.last_seen > fleets.PATIENCE_SECS and not theirs:
                error = UnavailableError(
                    f"Every worker with {kind.label} was lost, and none came in {fleets.PATIENCE_SECS:g} s.",
                    "The finished trials are stored. Start the workers again, and the same call resumes.",
                )
                for job in jobs:
                    job.team.end(error)
                while kind.pending:
                    yield Outcome(kind.pending.popleft(), kind.label, kind.device, error)

    def _place(self, member: Member, members: Sequence[Member]) -> None:
        kind = self._kinds[member.kind]
        in_the_way = [job for job in self._jobs if any(map(member.disturbs, job.team.members))]
        of_its_kind = sorted((job for job in self._jobs if job.kind is kind), key=lambda job: len(job.team.members))
        # A problem that lost its last device comes before a new one.
        if kind.pending and not in_the_way and all(job.team.members for job in of_its_kind):
            task, team = kind.pending.popleft(), Team(kind.device, kind.label, self._config)
            team.add(member, member.neighbours(members))
            self._jobs.append(_Job(task, kind, team, tuning := in_background(self._tune, task, team)))
            tuning.add_done_callback(lambda _: self._changed.set())
        elif teams := [job.team for job in of_its_kind if in_the_way in ([], [job]) and member not in job.team.unfit]:
            teams[0].add(member, member.neighbours(members))
