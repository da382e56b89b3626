"""`spoc report` and `spoc compare`."""

import sys
from pathlib import Path
from typing import Annotated

import attrs
import typer

from spoc import report as reports
from spoc.cli.common import JsonOption, VerboseOption, print_json
from spoc.cli.outputs import HtmlOption, Outputs, TraceOption
from spoc.errors import ArgumentError, SpocError
from spoc.profiling.device_record import DeviceRecord
from spoc.report.regression import THRESHOLD
from spoc.report.results import only_devices
from spoc.report.saving import as_text
from spoc.text import one_line, printable

_SLOWER, _BAD_INPUT = 1, 2

FilterOption = Annotated[
    str | None,
    typer.Option("--device", "-d", help="Only the measurements on this device (cuda:0) or backend (opencl)."),
]


def _is_on(device: DeviceRecord, wanted: str) -> bool:
    return wanted.strip().lower() in (device.id, device.id.partition(":")[0])


def _load(path: Path, wanted: str | None) -> reports.Results:
    results = reports.load(path)
    if wanted is None:
        return results
    devices = results.environment.devices
    kept = {device.id for device in devices if _is_on(device, wanted)}
    if not kept:
        raise ArgumentError(
            f"{path} has no results from {wanted!r}. Its devices: {', '.join(map(str, devices)) or 'none'}."
        )
    if not results.measurements and len(kept) < len(devices):
        raise ArgumentError(f"{path} is one profile of several devices, and cannot be split. Leave out --device.")
    return only_devices(results, kept)


def report(
    results: Annotated[Path, typer.Argument(help="Saved results: a profile, a benchmark or a tuning run.")],
    html: HtmlOption = None,
    trace: TraceOption = None,
    device: FilterOption = None,
    json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Show saved results, or make a report or a trace of them."""
    outputs = Outputs(trace=trace, html=html)
    outputs.check([results])
    loaded = _load(results, device)
    try:
        print(as_text(loaded) if json else f"{loaded}\n", end="", flush=True)
    finally:
        is_written = outputs.write(loaded)
    raise typer.Exit(int(not is_written))


def _fraction(text: str) -> float:
    """A bare 5 could mean 5% or five times, and a wrong guess would let every slowdown pass."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        raise ArgumentError(f"--threshold cannot be {text!r}. Give a percentage (5%) or a fraction (0.05).") from None
    if text.strip().endswith("%"):
        return number / 100
    if number >= 1:
        raise ArgumentError(f"--threshold {text} is ambiguous. Write {number:g}% or {number * 100:g}%.")
    return number


def compare(
    old: Annotated[Path, typer.Argument(help="The saved results to hold the new ones against.")],
    new: Annotated[Path, typer.Argument(help="The saved results to check.")],
    threshold: Annotated[str, typer.Option(help="The slowdown to allow: 5% or 0.05.")] = f"{THRESHOLD:.0%}",
    device: FilterOption = None,
    json: JsonOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Find what became slower. Exits with 1 for a significant slowdown over the threshold, and 2 for bad input."""
    try:
        changes = reports.compare(_load(old, device), _load(new, device), threshold=_fraction(threshold))
    except SpocError as error:
        print(f"Error: {printable(error)}", file=sys.stderr)
        raise typer.Exit(_BAD_INPUT) from None
    for warning in changes.warnings:
        print(one_line(f"Warning: {warning}"), file=sys.stderr)
    if json:
        print_json(attrs.asdict(changes) | {"regressions": len(changes.regressions)})
    else:
        print(attrs.evolve(changes, warnings=()))
    raise typer.Exit(_SLOWER if changes.regressions else 0)
