"""What a worker needs to run and check candidates. It is sent once."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from attrs import Factory, frozen
from numpy.typing import NDArray

from spoc.bench.measurement import Measurement
from spoc.checking.outputs import Outputs
from spoc.checking.tolerance import Tolerance
from spoc.compiler.plan import Plan
from spoc.errors import TuningError
from spoc.protocol import Binary
from spoc.tuning.records import TrialStatus

Expected = Mapping[int, NDArray[Any]]


@frozen(kw_only=True, eq=False)
class Output:
    """A write-only argument, which has no values to send."""

    shape: tuple[int, ...]
    dtype: Any


@frozen(kw_only=True)
class KernelWorkload:
    args: tuple[Any, ...]
    """An array with dimensions or an `Output` becomes a buffer. One object given twice is one buffer."""
    expected: Expected | None
    """None until the first candidate that runs becomes the reference."""
    tolerance: Tolerance = Factory(Tolerance)
    offsets: Mapping[int, int] = Factory(dict)
    """How far the caller's views start from an aligned address."""


@frozen(kw_only=True)
class FunctionWorkload:
    pickled_build: bytes
    expected: Expected | None
    tolerance: Tolerance = Factory(Tolerance)


Workload = KernelWorkload | FunctionWorkload


class Compiled(NamedTuple):
    plan: Plan
    binaries: tuple[Binary, ...]


class RanOnWrongDevice(TuningError):
    """Work on another device would seem to take no time. That is no candidate's fault."""


FINALIST_MAX_RATIO = 1.5


@frozen(kw_only=True)
class TrialOptions:
    warmups: int
    samples: int
    timeout_secs: float
    leader_ms: float | None = None
    is_asleep: bool = False
    """Whether the device has been idle. Only the parent knows, since several workers may use it."""
    accepted: frozenset[object] = frozenset()
    """The checksums of outputs that have passed, in any worker."""


class TrialFailed(Exception):
    def __init__(self, status: TrialStatus, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


class TrialTiming(NamedTuple):
    measurement: Measurement
    runs: int
    reference: Outputs | None
    """Its outputs, if it was the first to run and there was no reference."""
    accepted: frozenset[object]


class ExecutorLost(Exception):
    """A executor was closed, or cannot be reached. No candidate is to blame."""
