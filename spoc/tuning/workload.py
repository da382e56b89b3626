"""What a worker needs to run and check candidates. It is sent once."""

from collections.abc import Mapping
from typing import Any

from attrs import Factory, frozen
from numpy.typing import NDArray

from spoc.tuning.checking import Tolerance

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
class CallableWorkload:
    pickled_build: bytes
    expected: Expected | None
    tolerance: Tolerance = Factory(Tolerance)


Workload = KernelWorkload | CallableWorkload
