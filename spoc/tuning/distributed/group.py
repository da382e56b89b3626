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
from spoc.tuning.distributed.devices import Member
from spoc.tuning.executors.base import Crew, Order
from spoc.tuning.executors.pool import Crews
from spoc.tuning.messages import Lost, Rules, Timed, Workload
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Params, Progress
from spoc.tuning.scheduler import Lanes

_MOST_LAPSES = 3
_CLOSING_SECS = 10.0


class Team:
    """A `Venue`, and its contest's `Crews`."""

    is_solo = False

    def __init__(self, device: Device, label: str, config: TuningConfig) -> None:
        self.device, self.label, self._config = device, label, config
        self._lock = threading.Lock()
        self._neighbours: dict[Member, int] = {}
        self._crews: dict[Member, Crew] = {}
        self._order: Order | None = None
        self._ending: BaseException | None = None
        self._lapses: Counter[Member] = Counter()
        self.unfit: dict[Member, str] = {}
        """Those that cannot serve this problem, each with the reason."""

    @property
    def members(self) -> list[Member]:
        with self._lock:
            return list(self._neighbours)

    def add(self, member: Member, neighbours: int) -> None:
        with self._lock:
            self._neighbours[member] = neighbours

    def remove(self, member: Member) -> None:
        with self._lock:
            self._neighbours.pop(member, None)
            if crew := self._crews.pop(member, None):
                in_background(crew.close)

    def end(self, error: BaseException) -> None:
        """Makes its contest raise."""
        self._ending = error

    def present(self) -> Sequence[Crew]:
        with self._lock:
            if self._ending:
                raise self._ending
            for member, neighbours in self._neighbours.items():
                if member not in self._crews and self._order:
                    self._crews[member] = member.open_crew(self._order, neighbours)
            return list(self._crews.values())

    def dismiss(self, crew: Crew, error: BaseException) -> None:
        with self._lock:
            member = next((member for member, its_crew in self._crews.items() if its_crew is crew), None)
        if member:
            # A lapse may be a death that the scheduler has not yet noticed, or may pass.
            self._lapses[member] += 1
            if not isinstance(error, Lost) or self._lapses[member] >= _MOST_LAPSES:
                self.unfit = self.unfit | {member: str(error) or repr(error)}
            self.remove(member)

    @contextlib.contextmanager
    def crews(self, problem: Problem, workload: Callable[[], Workload], candidates: float) -> Iterator[Crews]:
        self._order = Order(workload=workload(), is_callable=problem._target.is_callable, candidates=candidates)
        try:
            yield self
        finally:
            with self._lock:
                crews, self._crews, self._order = self._crews, {}, None
            concurrent.futures.wait([in_background(crew.close) for crew in crews.values()], _CLOSING_SECS)

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool:
        rules = Rules(warmups=0, samples=1, timeout_secs=self._config.trial_timeout_secs or FIRST_TIMEOUT_SECS)
        with self.crews(problem, lambda: workload, len(candidates)) as crews:
            lanes = Lanes(problem, self.device, crews, lambda _: rules, None)
            outcomes = lanes.on_one(candidates, lambda lane: [lanes.trial(lane, c, rules) for c in candidates])
        return all(isinstance(outcome, Timed) for outcome in outcomes)

    def is_capturing(self, stream: Any) -> bool:
        return False

    def occupy(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
