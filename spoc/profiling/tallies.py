"""Running totals of time by kernel name, shared by all threads."""

import math
import threading
from collections.abc import Iterable

from attrs import frozen


@frozen
class KernelStats:
    """A snapshot of the statistics of one kernel's or copy's `name`.

    `invocations` counts its calls. `total_time_ms`, `min_time_ms` and `max_time_ms` are of their times on the device.
    """

    name: str
    invocations: int = 0
    total_time_ms: float = 0.0
    min_time_ms: float = 0.0
    max_time_ms: float = 0.0
    std_time_ms: float = 0.0
    """The spread: the population's standard deviation."""


class _Tally:
    """The running count, total, extremes and variance of one name's times."""

    __slots__ = ("count", "least", "mean", "most", "squares", "total")

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.mean = 0.0
        self.squares = 0.0
        self.least, self.most = math.inf, 0.0

    def add(self, time_ms: float) -> None:
        # Welford's update: a plain sum of squares cancels when the spread is small.
        self.count += 1
        self.total += time_ms
        step = time_ms - self.mean
        self.mean += step / self.count
        self.squares += step * (time_ms - self.mean)
        if time_ms < self.least:
            self.least = time_ms
        if time_ms > self.most:
            self.most = time_ms

    def snapshot(self, name: str) -> KernelStats:
        return KernelStats(name, self.count, self.total, self.least, self.most, math.sqrt(self.squares / self.count))


_tallies: dict[str, _Tally] = {}
_lock = threading.Lock()


def count(calls: Iterable[tuple[str, float]]) -> None:
    with _lock:
        for name, time_ms in calls:
            if name not in _tallies:
                _tallies[name] = _Tally()
            _tallies[name].add(time_ms)


def snapshot() -> dict[str, KernelStats]:
    with _lock:
        return {name: tally.snapshot(name) for name, tally in _tallies.items()}


def clear() -> None:
    with _lock:
        _tallies.clear()
