"""Where a tuning run takes place: on the tuner's own device, or on a team of identical ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from spoc.device import Device, stream_for
from spoc.tuning.config import FIRST_TIMEOUT_SECS, TuningConfig
from spoc.tuning.device_lock import exclusive_use
from spoc.tuning.executors.base import Crew
from spoc.tuning.executors.local import crew_class
from spoc.tuning.messages import Workload
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Params, Progress
from spoc.tuning.verifier import Checker


class Crews(Protocol):
    """Crews at identical devices, whose times can therefore be pooled."""

    is_solo: bool
    """There is one, for the whole run."""

    def present(self) -> Sequence[Crew]:
        """It raises if the run cannot go on."""

    def dismiss(self, crew: Crew, error: BaseException) -> None: ...


class Venue(Protocol):
    @property
    def device(self) -> Device: ...
    def is_capturing(self, stream: Any) -> bool: ...

    def occupy(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        """Keeps other runs away, unless its crews do so themselves."""

    def crews(
        self, problem: Problem, workload: Callable[[], Workload], candidates: float
    ) -> contextlib.AbstractContextManager[Crews]: ...

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool: ...


class _OneCrew:
    is_solo = True

    def __init__(self, crew: Crew) -> None:
        self._crew = crew

    def present(self) -> Sequence[Crew]:
        return [self._crew]

    def dismiss(self, crew: Crew, error: BaseException) -> None:
        raise error


class OwnDevice:
    def __init__(self, device: Device, config: TuningConfig) -> None:
        self.device, self._config = device, config

    def is_capturing(self, stream: Any) -> bool:
        return stream_for(self.device, stream)._is_capturing()

    def occupy(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        return exclusive_use(self.device, report)

    @contextlib.contextmanager
    def crews(self, problem: Problem, workload: Callable[[], Workload], candidates: float) -> Iterator[Crews]:
        crew = crew_class(problem._target.is_callable)(self.device, self._config.cache_dir, workload, candidates)
        with contextlib.closing(crew):
            yield _OneCrew(crew)

    def new_checker(self) -> Checker:
        return Checker(self.device, self._config.cache_dir, self._config.trial_timeout_secs or FIRST_TIMEOUT_SECS)

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool:
        with contextlib.closing(self.new_checker()) as checker:
            return checker.passes(problem, workload, candidates)
