"""`spoc tune`."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import attrs
import numpy as np
import typer

from spoc import ops
from spoc.bench.measurement import format_ms
from spoc.checks import format_table, printable
from spoc.cli.common import CacheOption, DeviceOption, JsonOption, print_json
from spoc.errors import ArgumentError, TuningError
from spoc.memory import to_device
from spoc.ops.matmul.case import Case
from spoc.ops.matmul.problem import case_to_tune, matmul_problem, random_operands
from spoc.tuner import KernelTuner
from spoc.tuning import Space, Trial, TuningConfig, TuningResult, formats
from spoc.tuning.formats.reuse import within
from spoc.tuning.records import Params, format_params

_DEFAULTS = TuningConfig()
_DEMO_SIZE = 1024
_ROWS_CHECKED = 256
_REPLAYED_TRIALS = 100


def tune(
    what: Annotated[str | None, typer.Argument(help="matmul, or a problem file: TOML or T1.")] = None,
    sizes: Annotated[list[str] | None, typer.Argument(help="For matmul: M N K. By default 1024 each.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="For matmul: float16, bfloat16, float32 or float64.  [default: float32]")
    ] = None,
    seconds: Annotated[float | None, typer.Option(help="The time to spend on trials.  [default: 10]")] = None,
    max_trials: Annotated[int | None, typer.Option(help="The most candidates to try.")] = None,
    threshold: Annotated[
        float, typer.Option(help="The gain needed to replace the default.")
    ] = _DEFAULTS.min_improvement_threshold,
    strategy: Annotated[str | None, typer.Option(help="model, random or exhaustive.  [default: model]")] = None,
    seed: int = 0,
    retune: Annotated[bool, typer.Option("--retune", help="Search further, though a result is stored.")] = False,
    t4: Annotated[Path | None, typer.Option("--t4", help="Write every trial to this file, as T4.")] = None,
    warm_start: Annotated[
        Path | None, typer.Option(help="Start from the results in a T4 file or a Kernel Tuner cache.")
    ] = None,
    replay: Annotated[Path | None, typer.Option(help="Search the results in such a file, and use no device.")] = None,
    device: DeviceOption = None,
    cache_dir: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Find the fastest correct kernel, and store it."""
    if unknown := [word for word in (what or "", *(sizes or ())) if word.startswith("--")]:
        raise ArgumentError(f"There is no option {unknown[0]}. See `spoc tune --help`.")
    _check_output(t4, [what, warm_start, replay])
    is_matmul = what is not None and what.lower() == ops.Operation.MATMUL
    if not is_matmul and (sizes or dtype):
        _check_is_file(what)
        raise ArgumentError("Sizes and --dtype are for matmul. A file describes its own arguments.")
    file = None if is_matmul or (what is None and replay) else formats.load_problem(_check_is_file(what))
    if file is not None:
        seconds = file.max_tuning_time_secs if seconds is None else seconds
        max_trials = file.max_trials if max_trials is None else max_trials
        strategy = strategy or file.strategy
    strategy = strategy or "model"
    config = TuningConfig(
        max_tuning_time_secs=_DEFAULTS.max_tuning_time_secs if seconds is None else seconds,
        max_trials=max_trials,
        min_improvement_threshold=threshold,
        seed=seed,
        cache_dir=cache_dir,
    )
    if replay is not None:
        if is_matmul:
            raise ArgumentError(f"A replay needs no operation. Run: spoc tune --replay {replay}")
        _replay(replay, file.problem.space if file else None, config, strategy, warm_start, t4, json)
        return

    shape = _matmul_sizes(sizes) if is_matmul else []
    tuner = KernelTuner(config, device=device)
    if file is None:
        case = case_to_tune(tuner.device, shape[0], shape[1], shape[2], dtype or "float32")
        problem = matmul_problem(tuner.device, case)
    else:
        problem = file.problem
    prior = _prior(warm_start, problem.space)
    result = tuner.tune(problem, retune=retune, strategy=strategy, prior=prior, progress=not json)
    if t4 is not None:
        formats.write_t4(t4, result)
    name = problem._target.name if file else "matmul"
    summary, figures = ({"kernel": name}, []) if file else _matmul_figures(tuner, case, result)
    if json:
        print_json(summary | _as_json(tuner, result))
    else:
        _print_result(f"{name} {problem._target.arguments}", tuner, result, figures)


def _check_is_file(what: str | None) -> str:
    if what is None or not (os.path.exists(what) or Path(what).suffix):
        problem = "Say what to tune." if what is None else f"Cannot tune {what!r}."
        raise ArgumentError(f"{problem} Try `spoc tune matmul 1024 1024 1024`, or `spoc tune problem.toml`.")
    return what


def _check_output(path: Path | None, inputs: list[Any]) -> None:
    """Before tuning, which can take long."""
    if path is None:
        return
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ArgumentError(f"Cannot write {str(path)!r}. Give --t4 a file's name, in a folder that exists.")
    if os.path.realpath(path) in map(os.path.realpath, filter(None, inputs)):
        raise ArgumentError(f"--t4 would overwrite {str(path)!r}, which this command reads. Choose another name.")


def _prior(path: Path | None, space: Space) -> list[tuple[Params, float | None]]:
    trials = [] if path is None else within(space, formats.read_results(path), str(path))
    return [(trial.params, trial.time_ms) for trial in trials]


def _replay(
    path: Path,
    space: Space | None,
    config: TuningConfig,
    strategy: str,
    warm_start: Path | None,
    t4: Path | None,
    json: bool,
) -> None:
    recorded = formats.read_results(path)
    recorded = recorded if space is None else within(space, recorded, str(path))
    if any(trial.params.keys() != recorded[0].params.keys() for trial in recorded):
        raise ArgumentError(f"The results in {path} do not all have the same parameters. Keep one kernel's in it.")
    optimum = _fastest(recorded, f"in {path}")
    budget = config.max_trials or (len(recorded) if strategy == "exhaustive" else _REPLAYED_TRIALS)
    prior = _prior(warm_start, Space.from_rows(trial.params for trial in recorded))
    asked = formats.replay(recorded, budget, config.seed, prior, strategy=strategy)
    if t4 is not None:
        formats.write_t4(t4, asked)
    best = _fastest(asked, "that the search asked for")
    if json:
        summary = {"params": best.params, "time_ms": best.time_ms, "best_recorded_ms": optimum.time_ms}
        print_json(summary | {"recorded": len(recorded), "trials": [attrs.asdict(trial) for trial in asked]})
        return
    print(printable(f"Replay of {path}: {len(asked)} of {len(recorded)} results\n"))
    rows = [("Winner", format_params(best.params)), ("Time", format_ms(best.time_ms or 0))]
    rows.append(("Best recorded", f"{format_ms(optimum.time_ms or 0)}, with {format_params(optimum.params)}"))
    print(format_table(rows))


def _fastest(trials: list[Trial], which: str) -> Trial:
    working = [trial for trial in trials if trial.time_ms]
    if not working:
        raise TuningError(f"Of the {len(trials)} results {which}, none has a time. Replay more results.")
    return min(working, key=lambda trial: trial.time_ms or 0)


def _matmul_figures(
    tuner: KernelTuner, case: Case, result: TuningResult
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """For JSON, and for people."""
    shape = [case.m, case.n, case.k]
    gflops, error = 2 * math.prod(shape) / (result.best.time_ms or math.nan) / 1e6, _error_against_numpy(tuner, case)
    summary = {"operation": "matmul", "shape": shape, "dtype": case.dtype, "gflops": gflops, "relative_error": error}
    return summary, [
        ("Speed", f"{gflops:,.{1 if gflops >= 10 else 3}f} GFLOP/s"),
        ("Error", f"{error:.1e} relative, against NumPy in float64"),
    ]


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
    print(result, end="\n\n")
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
