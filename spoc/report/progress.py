"""A live bar for a tuning run, on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from spoc.bench.measurement import format_ms
from spoc.checks import printable
from spoc.tuning import Progress

_STAGES = {"waiting": "waiting for another tuner on this device", "starting": "starting workers"}


def _status(progress: Progress) -> str:
    if progress.stage in _STAGES:
        return _STAGES[progress.stage]
    parts = [f"{progress.trials} trial{'s' * (progress.trials != 1)}"]
    if progress.failures:
        parts.append(f"{progress.failures} failed")
    if progress.best and progress.best.time_ms:
        parts.append(f"best {format_ms(progress.best.time_ms)}")
    return ", ".join(parts) + ", finals" * (progress.stage == "finals")


@contextlib.contextmanager
def show_progress(title: str) -> Iterator[Callable[[Progress], None]]:
    from rich import console, progress

    columns = (
        progress.TextColumn("Tuning {task.description}", markup=False),
        progress.BarColumn(bar_width=24),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
    )
    display = progress.Progress(*columns, console=console.Console(stderr=True), refresh_per_second=4)
    task = display.add_task(printable(title), total=1.0, status="")

    def report(update: Progress) -> None:
        display.update(task, completed=min(update.fraction, 0.99), status=_status(update))
        display.start()  # only now, so that a cache hit draws nothing

    try:
        yield report
        display.update(task, completed=1.0)
    finally:
        if display.live.is_started:
            display.stop()
