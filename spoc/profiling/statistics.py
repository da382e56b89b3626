"""The registry of time by kernel name, shared by all threads."""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Protocol

from attrs import frozen

from spoc import checks
from spoc.errors import ArgumentTypeError

# Finished commands are counted in batches, so that the pending list stays short at little cost.
_BATCH = 64


@frozen
class KernelStats:
    """A snapshot of one name's times."""

    name: str
    invocations: int = 0
    total_time_ms: float = 0.0
    min_time_ms: float = 0.0
    max_time_ms: float = 0.0
    std_time_ms: float = 0.0
    """The spread: the population's standard deviation."""


class Pending(Protocol):
    def is_done(self) -> bool: ...

    def take_ms(self) -> float:
        """Waits for the command. Called once."""


class _Tally:
    __slots__ = ("count", "least", "mean", "most", "squares", "total")

    def __init__(self) -> None:
        self.count, self.total, self.mean, self.squares = 0, 0.0, 0.0, 0.0
        self.least, self.most = math.inf, 0.0

    def add(self, time_ms: float) -> None:
        # Welford's update: a plain sum of squares cancels when the spread is small.
        self.count += 1
        self.total += time_ms
        step = time_ms - self.mean
        self.mean += step / self.count
        self.squares += step * (time_ms - self.mean)
        self.least, self.most = min(self.least, time_ms), max(self.most, time_ms)

    def snapshot(self, name: str) -> KernelStats:
        return KernelStats(name, self.count, self.total, self.least, self.most, math.sqrt(self.squares / self.count))


_tallies: dict[str, _Tally] = {}
_tallies_lock = threading.Lock()
_pending: deque[tuple[str, Pending]] = deque()
# Held while pending commands are counted, which can mean waiting. Launches never wait for it.
_counting = threading.Lock()


def record_kernel_invocation(name: str, time_ms: float) -> None:
    """Adds one call to a name's statistics, whether profiling is on or off."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"name must be text, not {name!r}.")
    time_ms = checks.real_number("time_ms", time_ms)
    with _tallies_lock:
        if name not in _tallies:
            _tallies[name] = _Tally()
        _tallies[name].add(time_ms)


def add_pending(name: str, command: Pending) -> None:
    _pending.append((name, command))
    if len(_pending) % _BATCH == 0 and _counting.acquire(blocking=False):
        try:
            while _pending and _pending[0][1].is_done():
                _count_oldest()
        finally:
            _counting.release()


def _count_oldest() -> None:
    name, command = _pending.popleft()
    time_ms = command.take_ms()
    if 0 <= time_ms < math.inf:  # a driver's impossible reading would spoil every figure
        record_kernel_invocation(name, time_ms)


def _snapshot() -> dict[str, KernelStats]:
    with _counting:
        for _ in range(len(_pending)):
            _count_oldest()
    with _tallies_lock:
        return {name: tally.snapshot(name) for name, tally in _tallies.items()}


def kernel_stats() -> list[KernelStats]:
    """All statistics, the largest total time first. Waits for pending launches."""
    return sorted(_snapshot().values(), key=lambda stats: (-stats.total_time_ms, stats.name))


def get_kernel_stats(name: str) -> KernelStats | None:
    """One name's statistics, or None if it has none. Waits for pending launches."""
    return _snapshot().get(name)


def reset_stats() -> None:
    """Forgets all statistics, and the launches still pending."""
    _snapshot()
    with _tallies_lock:
        _tallies.clear()


class _LiveTable(Mapping[str, KernelStats]):
    def __getitem__(self, name: str) -> KernelStats:
        return _snapshot()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(_snapshot())

    def __len__(self) -> int:
        return len(_snapshot())

    def __repr__(self) -> str:
        return repr(_snapshot())


kernel_stats_table: Mapping[str, KernelStats] = _LiveTable()
"""A live, read-only mapping from name to statistics."""


def avg_time_ms(stats: KernelStats) -> float:
    """The mean time of a call; 0.0 with no calls."""
    if not isinstance(stats, KernelStats):
        raise ArgumentTypeError(
            f"Expected KernelStats, not {stats!r}. get_kernel_stats gives None for a name that never ran."
        )
    return stats.total_time_ms / stats.invocations if stats.invocations else 0.0


def print_stats() -> None:
    """Prints a table of all statistics, the largest total time first."""
    rows = [["Kernel", "Calls", "Total ms", "Mean ms", "Min ms", "Max ms", "Std ms"]]
    for stats in kernel_stats():
        times = (
            stats.total_time_ms,
            avg_time_ms(stats),
            stats.min_time_ms,
            stats.max_time_ms,
            stats.std_time_ms,
        )
        rows.append([stats.name, str(stats.invocations), *(f"{time:.3f}" for time in times)])
    if len(rows) == 1:
        print("No kernel statistics yet. Launch inside `with spoc.with_profiling():` to gather some.")
    else:
        print(checks.format_table(rows, right=range(1, 7)))
