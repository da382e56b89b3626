"""What a tuning run asks of a device, here or on another machine."""

import functools
import pickle
from collections.abc import Sequence
from typing import Any, Protocol

from attrs import frozen

from spoc.bench.measurement import Measurement
from spoc.tuning.messages import TrialOptions, TrialTiming, Workload


class Executor(Protocol):
    """All that a contest asks of a device, here or on another machine. Calls block, and come from several threads.

    A `TrialFailed` is the candidate's fault. Any other error is the executor's.
    """

    name: str
    lookahead: int
    """How many candidates it can use at once."""
    compiles_while_timing: bool

    def get_ready(self) -> None: ...

    def prepare(self, key: str, candidate: Any, options: TrialOptions) -> None:
        """Compiles a candidate, and keeps it under `key`."""

    def trial(self, key: str, options: TrialOptions) -> TrialTiming: ...
    def final(
        self, keys: Sequence[str], options: TrialOptions, budget_ms: float, fewest_rounds: int
    ) -> list[Measurement]: ...

    def stop_compiling(self) -> None:
        """Ends work in progress, which would disturb the finals."""

    def close(self) -> None: ...


@frozen(kw_only=True, eq=False, slots=False)
class ExecutorSpec:
    """What a executor is opened for."""

    workload: Workload
    is_callable: bool
    candidates: float

    @functools.cached_property
    def pickled_workload(self) -> bytes:
        return pickle.dumps(self.workload, pickle.HIGHEST_PROTOCOL)
