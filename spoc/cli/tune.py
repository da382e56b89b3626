"""`spoc tune`."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, cast

import attrs
import numpy as np
import typer

from spoc.bench.measurement import format_ms
from spoc.checks import format_table, printable
from spoc.cli.common import CacheOption, DeviceOption, JsonOption, print_json
from spoc.cli.outputs import HtmlOption, Outputs, SaveOption, tuning_results
from spoc.errors import ArgumentError, TuningError
from spoc.memory import empty, to_device
from spoc.ops.case import Definition
from spoc.ops.catalogue import definitions, find_definition, problem_for
from spoc.ops.problem import OperationTarget
from spoc.report.saving import as_json
from spoc.tuner import KernelTuner
from spoc.tuning import Problem, Space, Trial, TuningConfig, TuningResult, formats
from spoc.tuning.formats.reuse import within
from spoc.tuning.records import Params, format_params

_DEFAULTS = TuningConfig()
_VALUES_CHECKED = 1 << 20
_REPLAYED_TRIALS = 100


def tune(
    what: Annotated[str | None, typer.Argument(help="An operation, or a problem file: TOML or T1.")] = None,
    sizes: Annotated[list[str] | None, typer.Argument(help="The operation's sizes, such as M N K.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="For an operation: float16, bfloat16, float32 or float64.  [default: float32]")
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
    save: SaveOption = None,
    html: HtmlOption = None,
    device: DeviceOption = None,
    cache_dir: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Find the fastest correct kernel, and store it."""
    if unknown := [word for word in (what or "", *(sizes or ())) if word.startswith("--")]:
        raise ArgumentError(f"There is no option {unknown[0]}. See `spoc tune --help`.")
    _check_output(t4, [what, warm_start, replay])
    (outputs := Outputs(save=save, html=html)).check([what, warm_start, replay, t4])
    operation = find_definition(what)
    if operation is None and (sizes or dtype):
        _check_is_file(what)
        raise ArgumentError("Sizes and --dtype are for operations. A file describes its own arguments.")
    file = None if operation or (what is None and replay) else formats.load_problem(_check_is_file(what))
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
        if operation:
            raise ArgumentError(f"A replay needs no operation. Run: spoc tune --replay {replay}")
        if save or html:
            raise ArgumentError("A replay makes no report. Leave out --save and --html; --t4 writes its trials.")
        _replay(replay, file.problem.space if file else None, config, strategy, warm_start, t4, json)
        return

    shape = _sizes(operation, sizes) if operation else []
    tuner = KernelTuner(config, device=device)
    problem = file.problem if file else problem_for(tuner.device, what, shape, dtype or "float32")
    prior = _prior(warm_start, problem.space)
    result = tuner.tune(problem, retune=retune, strategy=strategy, prior=prior, progress=not json)
    if t4 is not None:
        formats.write_t4(t4, result)
    name = problem._target.name
    summary, figures = ({"kernel": name}, []) if file else _operation_figures(tuner, problem, shape, result)
    results = tuning_results(problem, result)
    if json:
        print_json(summary | _as_json(tuner, result) | as_json(results))
    else:
        _print_result(f"{name} {problem._target.arguments}", tuner, result, figures)
    raise typer.Exit(int(not outputs.write(results)))


def _check_is_file(what: str | None) -> str:
    if what is None or not (os.path.exists(what) or Path(what).suffix):
        problem = "Say what to tune." if what is None else f"Cannot tune {what!r}."
        raise ArgumentError(
            f"{problem} Try `spoc tune matmul 1024 1024 1024`, or `spoc tune problem.toml`. "
            f"The operations are {', '.join(definitions())}."
        )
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


def _operation_figures(
    tuner: KernelTuner, problem: Problem, shape: list[int], result: TuningResult
) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """For JSON, and for people."""
    target = cast(OperationTarget, problem._target)
    case, error = target.case, _error_against_numpy(tuner, target, result)
    gflops, gbytes = (count / (result.best.time_ms or math.nan) / 1e6 for count in (case.flops, case.bytes_moved))
    summary = {"operation": target.operation, "shape": shape, "dtype": case.dtype, "gflops": gflops}
    speeds = [(speed, unit) for speed, unit in ((gflops, "GFLOP/s"), (gbytes, "GB/s")) if speed]
    return summary | {"gbytes_per_second": gbytes, "relative_error": error}, [
        ("Speed", ", ".join(f"{speed:,.{1 if speed >= 10 else 3}f} {unit}" for speed, unit in speeds)),
        ("Error", f"{error:.1e} relative, against NumPy in float64"),
    ]


def _sizes(operation: Definition, words: list[str] | None) -> list[int]:
    try:
        sizes = [int(word) for word in words] if words else list(operation.usual_shape)
    except ValueError:
        sizes = []
    if len(sizes) not in operation.ranks:
        raise ArgumentError(
            f"{operation.name} takes whole numbers, as {operation.input_shape}, and got: {' '.join(words or ())}"
        )
    return sizes


def _error_against_numpy(tuner: KernelTuner, target: OperationTarget, result: TuningResult) -> float:
    """Of the winner in this process, on other values than it was checked on."""
    case, device = target.case, tuner.device
    inputs, expected, _ = case.example(np.random.default_rng(1))
    out = empty(device, case.shapes[0], case.dtype)
    result.kernel([out, *(to_device(device, x) if isinstance(x, np.ndarray) else x for x in inputs)])
    step = expected.size // _VALUES_CHECKED | 1
    actual, exact = (values.reshape(-1)[::step].astype(np.float64) for values in (out.numpy(), expected))
    return float(np.linalg.norm(actual - exact) / (np.linalg.norm(exact) or 1))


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
