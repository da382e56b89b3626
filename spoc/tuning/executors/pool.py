"""Where a tuning run takes place: on the tuner's own device, or on a team of identical ones."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from spoc.device import Device, stream_for
from spoc.tuning.config import FIRST_TIMEOUT_SECS, TuningConfig
from spoc.tuning.device_lock import exclusive_use
from spoc.tuning.executors.base import Executor
from spoc.tuning.executors.local import executor_class
from spoc.tuning.messages import Workload
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Params, Progress
from spoc.tuning.verifier import WinnerVerifier


class Crews(Protocol):
    """Crews at identical devices, whose times can therefore be pooled."""

    is_solo: bool
    """There is one, for the whole run."""

    def present(self) -> Sequence[Executor]:
        """It raises if the run cannot go on."""

    def dismiss(self, executor: Executor, error: BaseException) -> None: ...


class Venue(Protocol):
    @property
    def device(self) -> Device: ...
    def is_capturing(self, stream: Any) -> bool: ...

    def occupy(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        """Keeps other runs away, unless its executors do so themselves."""

    def executors(
        self, problem: Problem, workload: Callable[[], Workload], candidates: float
    ) -> contextlib.AbstractContextManager[Crews]: ...

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool: ...


class _OneCrew:
    is_solo = True

    def __init__(self, executor: Executor) -> None:
        self._executor = executor

    def present(self) -> Sequence[Executor]:
        return [self._executor]

    def dismiss(self, executor: Executor, error: BaseException) -> None:
        raise error


class OwnDevice:
    def __init__(self, device: Device, config: TuningConfig) -> None:
        self.device, self._config = device, config

    def is_capturing(self, stream: Any) -> bool:
        return stream_for(self.device, stream)._is_capturing()

    def occupy(self, report: Callable[[Progress], None]) -> contextlib.AbstractContextManager[None]:
        return exclusive_use(self.device, report)

    @contextlib.contextmanager
    def executors(self, problem: Problem, workload: Callable[[], Workload], candidates: float) -> Iterator[Crews]:
        executor = executor_class(problem._tunable.is_callable)(
            self.device, self._config.cache_dir, workload, candidates
        )
        with contextlib.closing(executor):
            yield _OneCrew(executor)

    def new_verifier(self) -> WinnerVerifier:
        return WinnerVerifier(
            self.device, self._config.cache_dir, self._config.trial_timeout_secs or FIRST_TIMEOUT_SECS
        )

    def passes(self, problem: Problem, workload: Workload, candidates: Sequence[Params]) -> bool:
        with contextlib.closing(self.new_verifier()) as verifier:
            return verifier.passes(problem, workload, candidates)
