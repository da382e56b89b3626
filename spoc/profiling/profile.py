"""A profile: a table of where the time went, and the timeline behind it."""

from collections.abc import Sequence

import numpy as np
from attrs import field, frozen
from numpy.typing import NDArray

from spoc.display import Displayed
from spoc.profiling.batch import Kind, Track
from spoc.text import format_ms, format_table, one_line


@frozen(kw_only=True)
class ProfileRow:
    """The totals of all calls of one `name` on one device.

    `calls` counts them. `total_ms`, `median_ms`, `min_ms`, `max_ms` and the standard deviation `std_ms` are of their
    times.
    """

    name: str
    kind: str
    """One of "kernel", "copy" (fills too), "recorded" and "span". A span's times are the host's."""
    device: str
    """Empty for what the program recorded itself. For a span, the device that ran its work, if just one did."""
    calls: int
    total_ms: float
    median_ms: float
    std_ms: float
    min_ms: float
    max_ms: float
    samples_ms: tuple[float, ...] = field(repr=False)
    """Every call's time, or a random choice of them if there are many."""
    device_ms: float | None = None
    """For a span, the total of the commands that were launched inside."""
    flops: float = 0.0
    """For a span, the floating-point operations that it declared, over all calls."""
    bytes: float = 0.0
    """For a span, the bytes that it declared, over all calls."""
    dtype: str = "float32"
    """For a span, the type of the arithmetic that it declared."""


@frozen(kw_only=True, eq=False)
class Timeline:
    """A profile's events, as columns with an entry for each. Times are nanoseconds since the profile began."""

    tracks: tuple[Track, ...]
    row: NDArray[np.int64]
    track: NDArray[np.int64]
    start_ns: NDArray[np.int64]
    duration_ns: NDArray[np.int64]
    launch_track: NDArray[np.int64]
    """The thread that launched it, or -1."""
    launch_ns: NDArray[np.int64]
    launch_duration_ns: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.row)


@frozen(kw_only=True, eq=False)
class Profile(Displayed):
    """Where a program's time went: a row of totals for each kernel, copy and span. Printing it shows a table.

    `record_profile` makes one, and `spoc.report` saves and draws it.
    """

    rows: tuple[ProfileRow, ...]
    """The rows, with the largest total first and spans last."""
    wall_ms: float
    """The length of the whole recording, on the host's clock."""
    dropped: int
    """The number of events that the rows count, but that came after the timeline was full."""
    lost: int
    """The number of commands whose time could not be read."""
    notes: tuple[str, ...]
    """Sentences on what the profile is missing, and why."""
    _timeline: Timeline = field(repr=False)

    def __str__(self) -> str:
        tables = [table for table in (command_table(self), span_table(self)) if len(table) > 1]
        parts = [format_table(table, right=numeric_columns(table[0])) for table in tables]
        return "\n\n".join([*parts, "\n".join(map(one_line, (summary(self), *self.notes)))])


_WORDS = ("Kind", "Device", "Name", "Span")


def timeline_of(profile: Profile) -> Timeline:
    return profile._timeline


def numeric_columns(header: Sequence[str]) -> list[int]:
    return [at for at, title in enumerate(header) if title not in _WORDS]


def commands_of(profile: Profile) -> list[ProfileRow]:
    return [row for row in profile.rows if row.kind != Kind.SPAN]


def command_table(profile: Profile) -> list[list[str]]:
    """The name comes last, since one can be longer than a line."""
    rows = commands_of(profile)
    total_ms = sum(row.total_ms for row in rows) or 1.0
    table = [["Calls", "Total", "Share", "Median", "Spread", "Kind", "Device", "Name"]]
    for row in rows:
        figures = [f"{row.calls:,}", format_ms(row.total_ms), f"{row.total_ms / total_ms:.1%}"]
        table.append([*figures, format_ms(row.median_ms), format_ms(row.std_ms), row.kind, row.device, row.name])
    if len({row.device for row in rows} - {""}) < 2:
        return [[*line[:-2], line[-1]] for line in table]
    return table


def span_table(profile: Profile) -> list[list[str]]:
    table = [["Calls", "On host", "Median", "Spread", "On device", "Span"]]
    for row in profile.rows:
        if row.kind == Kind.SPAN:
            times = map(format_ms, (row.total_ms, row.median_ms, row.std_ms))
            table.append(
                [f"{row.calls:,}", *times, "" if row.device_ms is None else format_ms(row.device_ms), row.name]
            )
    return table


def summary(profile: Profile) -> str:
    rows = [row for row in commands_of(profile) if row.device]
    if not rows:
        return f"No kernels or copies were seen in a run of {format_ms(profile.wall_ms)}. Subprocesses are left out."
    calls = sum(row.calls for row in rows)
    devices = ", ".join(sorted({row.device for row in rows}))
    return (
        f"{calls:,} {'kernel or copy' if calls == 1 else 'kernels and copies'} took "
        f"{format_ms(sum(row.total_ms for row in rows))} on {devices}, in a run of {format_ms(profile.wall_ms)}."
    )
