"""`spoc tune`."""

import math
from typing import Annotated, Any

import attrs
import numpy as np
import typer

from spoc import ops
from spoc.bench.measurement import format_ms
from spoc.checks import format_table, printable
from spoc.cli.common import CacheOption, DeviceOption, JsonOption, print_json
from spoc.errors import ArgumentError
from spoc.memory import to_device
from spoc.ops.matmul.case import Case
from spoc.ops.matmul.problem import case_to_tune, matmul_problem, random_operands
from spoc.report.tables import leading_trials
from spoc.tuner import KernelTuner
from spoc.tuning import TuningConfig, TuningResult
from spoc.tuning.records import format_params

_DEFAULTS = TuningConfig()
_DEMO_SIZE = 1024
_ROWS_CHECKED = 256


def tune(
    what: Annotated[str, typer.Argument(help="matmul")],
    sizes: Annotated[list[str] | None, typer.Argument(help="For matmul: M N K. By default 1024 each.")] = None,
    dtype: Annotated[str, typer.Option(help="float16, bfloat16, float32 or float64.")] = "float32",
    seconds: Annotated[float | None, typer.Option(help="The time to spend on trials.  [default: 10]")] = None,
    max_trials: Annotated[int | None, typer.Option(help="The most candidates to try.")] = None,
    threshold: Annotated[
        float, typer.Option(help="The gain needed to replace the default.")
    ] = _DEFAULTS.min_improvement_threshold,
    strategy: Annotated[str | None, typer.Option(help="model, random or exhaustive.  [default: model]")] = None,
    seed: int = 0,
    retune: Annotated[bool, typer.Option("--retune", help="Search further, though a result is stored.")] = False,
    device: DeviceOption = None,
    cache_dir: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Find the fastest correct kernel, and store it."""
    if unknown := [word for word in (what, *(sizes or ())) if word.startswith("--")]:
        raise ArgumentError(f"There is no option {unknown[0]}. See `spoc tune --help`.")
    if what.lower() != ops.Operation.MATMUL:
        raise ArgumentError(f"Cannot tune {what!r}. Try `spoc tune matmul 1024 1024 1024`.")
    config = TuningConfig(
        max_tuning_time_secs=_DEFAULTS.max_tuning_time_secs if seconds is None else seconds,
        max_trials=max_trials,
        min_improvement_threshold=threshold,
        seed=seed,
        cache_dir=cache_dir,
    )
    m, n, k = _matmul_sizes(sizes)
    tuner = KernelTuner(config, device=device)
    case = case_to_tune(tuner.device, m, n, k, dtype)
    problem = matmul_problem(tuner.device, case)
    result = tuner.tune(problem, retune=retune, strategy=strategy or "model", progress=not json)
    gflops, error = 2 * m * n * k / (result.best.time_ms or math.nan) / 1e6, _error_against_numpy(tuner, case)
    summary = {
        "operation": "matmul",
        "shape": [m, n, k],
        "dtype": case.dtype,
        "gflops": gflops,
        "relative_error": error,
    }
    if json:
        print_json(summary | _as_json(tuner, result))
    else:
        figures = [
            ("Speed", f"{gflops:,.{1 if gflops >= 10 else 3}f} GFLOP/s"),
            ("Error", f"{error:.1e} relative, against NumPy in float64"),
        ]
        _print_result(f"matmul {problem._target.arguments}", tuner, result, figures)


def _matmul_sizes(words: list[str] | None) -> list[int]:
    try:
        sizes = [int(word) for word in words] if words else [_DEMO_SIZE] * 3
    except ValueError:
        sizes = []
    if len(sizes) != 3:
        raise ArgumentError(f"matmul takes three whole numbers, M N K, and got: {' '.join(words or ())}")
    return sizes


def _error_against_numpy(tuner: KernelTuner, case: Case) -> float:
    """Through `ops.matmul`, as an application would run it, on an even spread of rows."""
    a, b = random_operands(case)
    rows = np.unique(np.linspace(0, case.m - 1, _ROWS_CHECKED).astype(int))
    product = ops.matmul(to_device(tuner.device, a), to_device(tuner.device, b), tuner=tuner).numpy()
    exact = a[rows].astype(np.float64) @ b.astype(np.float64)
    return float(np.linalg.norm(product[rows].astype(np.float64) - exact) / np.linalg.norm(exact))


def _gain(result: TuningResult) -> float | None:
    return result.default.time_ms / result.best.time_ms if result.default.time_ms and result.best.time_ms else None


def _as_json(tuner: KernelTuner, result: TuningResult) -> dict[str, Any]:
    return {
        "device": tuner.device.id,
        "device_name": tuner.device.name,
        "params": result.best.params,
        "time_ms": result.best.time_ms,
        "gain": _gain(result),
        "ties": [trial.params for trial in result.ties],
        "from_cache": result.from_cache,
        "verified": result.verified,
        "trials": [attrs.asdict(trial) for trial in result.trials],
    }


def _print_result(title: str, tuner: KernelTuner, result: TuningResult, figures: list[tuple[str, str]]) -> None:
    source = " from the store (--retune searches further)" if result.from_cache else ""
    print(printable(f"{title} on {tuner.device.id} ({tuner.device.name}): {len(result.trials)} trials{source}\n"))
    print(leading_trials(result), end="\n\n")
    if (gain := _gain(result)) is None:
        verdict = f"the default ended in {result.default.status}"
    elif result.best == result.default:
        verdict = f"1.00× the default, which no candidate beat by {tuner.config.min_improvement_threshold:.0%}"
    else:
        verdict = f"{gain:.2f}× the default"
    rows = [("Winner", format_params(result.best.params)), ("Time", format_ms(result.best.time_ms or 0))]
    rows += [*figures[:1], ("Gain", verdict), *figures[1:]]
    if not result.verified:
        rows.append(("Unverified", "there was no reference, so candidates were only compared with each other"))
    print(format_table(rows))
