"""The store's finished runs as JSON, for an application to ship. docs/formats.md describes the file."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs

from spoc.errors import ArgumentError, FormatVersionError
from spoc.files import parse_json, read_text, write_json
from spoc.tuning.records import Trial, TrialStatus, params_key
from spoc.tuning.storage.database import Run, Store

FORMAT = "spoc-tuning-export"
VERSION = 1

_NUMBER = (int, float)
_RUN_TYPES = {"verified": bool, "default_params": dict, "finalists": list, "updated": _NUMBER}


def export_runs(store: Store, runs: Iterable[Run], path: Path) -> int:
    if os.path.realpath(path) == os.path.realpath(store.path):
        raise ArgumentError(f"{path} is the store itself. Export to another file, such as tuned.json.")
    finished = [
        attrs.asdict(run) | {"trials": [attrs.asdict(trial) for trial in store.trials(run)]}
        for run in runs
        if run.finalists
    ]
    write_json(path, {"format": FORMAT, "version": VERSION, "runs": finished})
    return len(finished)


def import_runs(store: Store, path: Path, device_name: str | None = None) -> int:
    """Nothing is added unless the whole file is sound."""
    results = [(run, trials) for run, trials in read_export(path) if device_name in (None, run.device_name)]
    latest = {run.key: run.updated for run in store.runs() if run.finalists}
    newer = [(run, trials) for run, trials in results if run.updated > latest.get(run.key, -math.inf)]
    if newer:
        store.save_all(newer, replace=True)
    return len(newer)


def read_export(path: Path) -> list[tuple[Run, list[Trial]]]:
    data = parse_json(path, read_text(path))
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ArgumentError(f"{path} is not an export of spoc's. Make one with `spoc cache export`.")
    where = "the top"
    try:
        if (version := _field(data, "version", int)) > VERSION:
            raise FormatVersionError(
                f"{path} has format version {version}, and this spoc reads up to {VERSION}. Upgrade spoc."
            )
        results = []
        for number, entry in enumerate(_field(data, "runs", list), start=1):
            where = f"run {number}"
            results.append(_read_run(entry))
    except (ValueError, OverflowError) as error:
        raise ArgumentError(f"{path} is damaged at {where}: {error}. Nothing was imported; export it again.") from None
    return results


def _field(record: Any, name: str, kind: Any) -> Any:
    if not isinstance(record, dict) or name not in record:
        raise ValueError(f"{name!r} is missing")
    value = record[name]
    if not isinstance(value, kind) or (isinstance(value, float) and not math.isfinite(value)):
        raise ValueError(f"{name!r} cannot be {value!r:.60}")
    if isinstance(value, str):
        value.encode()  # JSON can spell half a character, which SQLite refuses
    return value


def _read_trial(entry: Any) -> Trial:
    status = TrialStatus(_field(entry, "status", str))
    measured = _NUMBER if status is TrialStatus.OK else type(None)
    time_ms, score = (_field(entry, name, measured) for name in ("time_ms", "score"))
    samples = tuple(_field({"samples_ms": ms}, "samples_ms", _NUMBER) for ms in _field(entry, "samples_ms", list))
    runs = _field(entry, "runs", int)
    if (time_ms is not None and time_ms <= 0) or not 0 <= runs < 2**63:
        raise ValueError("a time or a count is impossible")
    times = [None if value is None else float(value) for value in (time_ms, score)]
    return Trial(
        _field(entry, "params", dict),
        status,
        times[0],
        _field(entry, "message", str),
        samples,
        runs,
        times[1],
    )


def _read_run(entry: Any) -> tuple[Run, list[Trial]]:
    values = {field.name: _field(entry, field.name, _RUN_TYPES.get(field.name, str)) for field in attrs.fields(Run)}
    values["updated"] = float(values["updated"])
    run = Run(**values)
    trials = [_read_trial(trial) for trial in _field(entry, "trials", list)]
    working = {params_key(trial.params) for trial in trials if trial.status is TrialStatus.OK}
    if not run.finalists:
        raise ValueError("it has no finalists")
    for finalist in run.finalists:
        _field(finalist, "score", _NUMBER), _field(finalist, "launch", str)
        if params_key(_field(finalist, "params", dict)) not in working:
            raise ValueError("a finalist is not among its working trials")
        if not all(type(tie) is int and 0 <= tie < len(run.finalists) for tie in _field(finalist, "ties", list)):
            raise ValueError("a tie names no finalist")
    return run, trials
