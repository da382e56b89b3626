"""What tuning reports."""

import json
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, TypeAlias

from attrs import field, frozen

from spoc.schema import SchemaError, Score, read_field

Params: TypeAlias = Mapping[str, Any]


class TrialStatus(StrEnum):
    OK = "ok"
    COMPILE_ERROR = "compile_error"
    LAUNCH_ERROR = "launch_error"
    WRONG_RESULT = "wrong_result"
    OUT_OF_BOUNDS = "out_of_bounds"
    CRASHED = "crashed"
    TIMEOUT = "timeout"


@frozen
class Trial:
    """One candidate's outcome. Only an `ok` one has a time."""

    params: dict[str, Any]
    status: TrialStatus
    time_ms: float | None = None
    message: str = ""
    samples_ms: tuple[float, ...] = field(default=(), repr=False)
    runs: int = field(default=0, repr=False)
    """How often it ran under the timer in its trial, with warming up."""
    score: Score | None = field(default=None, repr=False)
    """What was minimised: the time, or the problem's objective."""


@frozen(kw_only=True)
class Progress:
    """What a `progress=` function is given, after each trial."""

    stage: str
    """One of "waiting" (for another tuner on this device), "starting", "searching" or "finals"."""
    fraction: float = 0.0
    trials: int = 0
    failures: int = 0
    latest: Trial | None = None
    best: Trial | None = None
    worker: str = ""
    """Who ran the latest trial, or runs the finals: a device's id, or a Dask worker's name."""
    workers: int = 1
    """How many are at work."""
    device: str = ""
    """With `devices=` or `cluster=`, the kind of device that this is about: a key of `TuningResult.by_device`."""


def read_trials(data: Any, where: str = "") -> tuple[Trial, ...]:
    """The `trials` of an export's run or of saved results. It raises a `SchemaError` if one is not sound."""
    trials: tuple[Trial, ...] = read_field(data, "trials", tuple[Trial, ...], where)
    for number, trial in enumerate(trials):
        is_ok = trial.status is TrialStatus.OK
        if is_ok != bool(trial.time_ms) or (trial.score is not None and not is_ok):
            raise SchemaError(f"{where}.trials[{number}] has a time that does not go with its status".lstrip("."))
    return trials


def params_key(params: Params) -> str:
    return json.dumps(dict(params), sort_keys=True)


def format_params(params: Params) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())
