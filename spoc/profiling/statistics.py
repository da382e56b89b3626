"""Reads and prints the statistics of time by kernel name."""

from collections.abc import Iterator, Mapping

from spoc import checks
from spoc.errors import ArgumentTypeError
from spoc.profiling import feed, pending, tallies
from spoc.profiling.tallies import KernelStats
from spoc.text import format_table


def record_kernel_invocation(name: str, time_ms: float) -> None:
    """Adds one call to a name's statistics, whether profiling is on or off."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"name must be text, not {name!r}.")
    time_ms = checks.real_number("time_ms", time_ms)
    tallies.count([(name, time_ms)])
    if feed.sinks:
        feed.add_recorded(name, time_ms)


def _snapshot() -> dict[str, KernelStats]:
    pending.read_all()
    return tallies.snapshot()


def kernel_stats() -> list[KernelStats]:
    """All statistics, the largest total time first. Waits for pending launches."""
    return sorted(_snapshot().values(), key=lambda stats: (-stats.total_time_ms, stats.name))


def get_kernel_stats(name: str) -> KernelStats | None:
    """One name's statistics, or None if it has none. Waits for pending launches."""
    return _snapshot().get(name)


def reset_stats() -> None:
    """Forgets all statistics, and the launches still pending."""
    pending.read_all()
    tallies.clear()


class _LiveTable(Mapping[str, KernelStats]):
    """The mapping behind `kernel_stats_table`. Every read takes a new snapshot."""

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
        print(format_table(rows, right=range(1, 7)))
