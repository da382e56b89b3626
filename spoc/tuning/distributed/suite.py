"""Many problems on many devices, and one export of their results."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from attrs import frozen

from spoc.errors import ArgumentError, ArgumentTypeError, SpocError
from spoc.files import check_output_paths
from spoc.tuning.description import DeviceDescription
from spoc.tuning.distributed.devices import DeviceSource
from spoc.tuning.distributed.dispatcher import Dispatcher
from spoc.tuning.distributed.each_kind import tune_on_group
from spoc.tuning.distributed.group import DeviceGroup
from spoc.tuning.engine import Engine, TuneRequest
from spoc.tuning.formats.suite_file import SuiteRow, bad_rows
from spoc.tuning.result import TuningResult
from spoc.tuning.storage import exports
from spoc.tuning.storage.database import Store, StoredRun
from spoc.tuning.storage.keys import describe_run

RowRequest = Callable[[SuiteRow, DeviceDescription], TuneRequest]


@frozen(kw_only=True)
class SuiteEntry:
    """One row of a suite on one kind of device. It has a result, or else an error."""

    line: int
    operation: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    result: TuningResult | None
    error: str = ""


@frozen(kw_only=True)
class SuiteResult:
    """What `KernelTuner.tune_suite` returns: an entry for each row and kind of device, and the export."""

    entries: tuple[SuiteEntry, ...]
    """In the file's order."""
    left_out: dict[str, str]
    export: Path | None
    """None if no row could be tuned."""
    exported: int


def check_export(path: Path) -> None:
    """Call it before tuning, which can take long. Only an earlier export may be replaced."""
    check_output_paths({"the export": path})
    if os.path.isfile(path) and path.stat().st_size:
        try:
            exports.read_export(path)
        except ArgumentError:
            raise ArgumentError(
                f"The export would replace {str(path)!r}, which is not one. Choose another name."
            ) from None


def check_rows(path: Path, rows: Sequence[SuiteRow], source: DeviceSource, request_for: RowRequest) -> None:
    """A row is bad if it makes sense on no device. One that only does not fit fails later, and alone."""
    devices = {entry.device.key: entry.device for entry in source.entries()}.values()

    def fault(row: SuiteRow) -> str:
        message = ""
        for device in devices:
            try:
                request_for(row, device)
            except (ArgumentError, ArgumentTypeError) as error:
                message = str(error)
                continue
            except SpocError:
                pass
            return ""
        return message

    if faults := {row.line: message for row in rows if (message := fault(row))}:
        raise bad_rows(path, faults)


def tune_rows(
    engine: Engine,
    source: DeviceSource,
    rows: Sequence[SuiteRow],
    request_for: RowRequest,
    export: Path,
    announce: Callable[[SuiteEntry, int], None],
) -> SuiteResult:
    """`announce` is given each entry as it ends, and the number of entries to expect."""
    wanted: list[StoredRun] = []
    locks: dict[tuple[str, str], threading.Lock] = {}

    def tune(row: SuiteRow, group: DeviceGroup) -> TuningResult:
        request = request_for(row, group.device)
        wanted.append(run := describe_run(group.device, request.problem))
        with locks.setdefault(run.key, threading.Lock()):  # rows that differ can still share a winner
            return tune_on_group(engine, request, group)

    entries = []
    dispatcher = Dispatcher(source, rows, tune)
    with contextlib.closing(dispatcher.results()) as results:
        for row, label, _, result in results:
            entry = SuiteEntry(
                line=row.line,
                operation=row.operation,
                shape=row.shape,
                dtype=row.dtype,
                device=label,
                result=result if isinstance(result, TuningResult) else None,
                error="" if isinstance(result, TuningResult) else str(result),
            )
            entries.append(entry)
            announce(entry, dispatcher.total)
    runs = _runs_to_ship(engine.store, wanted)
    return SuiteResult(
        entries=tuple(sorted(entries, key=lambda entry: (entry.line, entry.device))),
        left_out=dispatcher.left_out,
        export=export if runs else None,
        exported=exports.export_runs(engine.store, runs, export) if runs else 0,
    )


def _runs_to_ship(store: Store, wanted: Sequence[StoredRun]) -> list[StoredRun]:
    """Also the stored results of devices that are absent today, so that runs on several clusters add up."""
    keys = {run.key for run in wanted}
    cases = {(run.operation, run.arguments) for run in wanted}
    stored = [run for run in store.runs() if run.finalists and (run.operation, run.arguments) in cases]
    stored.sort(key=lambda run: (run.key in keys, run.updated))
    latest = {(run.operation, run.arguments, run.device_key): run for run in stored}
    return [latest[key] for key in sorted(latest)]
