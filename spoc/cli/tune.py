"""`spoc tune`."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from spoc.cli.common import CacheOption, JsonOption, print_json
from spoc.cli.outputs import HtmlOption, Outputs, SaveOption, tuning_results
from spoc.cli.tune_output import print_suite, print_tuned
from spoc.device import Device
from spoc.errors import ArgumentError, TuningError
from spoc.ops.core.catalogue import definitions, find_definition, problem_for, sizes_from
from spoc.text import format_ms, format_table, printable
from spoc.tuner import KernelTuner
from spoc.tuning import Problem, Space, Trial, TuningConfig, formats
from spoc.tuning.distributed.local import choose_devices
from spoc.tuning.formats.reuse import within
from spoc.tuning.records import Params, format_params

_DEFAULTS = TuningConfig()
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
    suite: Annotated[Path | None, typer.Option(help="Tune each operation and shape in this CSV file.")] = None,
    export: Annotated[
        Path | None, typer.Option(help="Where a suite's results go.  [default: its name, with .tuned.json]")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(help="Tune on a Dask cluster: its scheduler's address, or its scheduler file.")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option("--device", "-d", help="A device's id, a backend, or several: cuda:0,cuda:1 or cuda:all or all."),
    ] = None,
    cache_dir: CacheOption = None,
    json: JsonOption = False,
) -> None:
    """Find the fastest correct kernel, and store it."""
    if unknown := [word for word in (what or "", *(sizes or ())) if word.startswith("--")]:
        raise ArgumentError(f"There is no option {unknown[0]}. See `spoc tune --help`.")
    if suite is None and what and what.lower().endswith((".csv", ".tsv")) and not sizes:
        suite, what = Path(what), None
    files = {"--t4": t4, "--warm-start": warm_start, "--replay": replay, "--save": save, "--html": html}
    _check_suite_options(suite, export, {what or "": what, **files})
    (outputs := Outputs(save=save, html=html)).check([what, warm_start, replay, cluster], {"--t4": t4})
    operation = find_definition(what)
    if operation is None and suite is None and (sizes or dtype):
        _check_is_file(what)
        raise ArgumentError("Sizes and --dtype are for operations. A file describes its own arguments.")
    file = None if operation or (what is None and (replay or suite)) else formats.load_problem(_check_is_file(what))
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
        if cluster is not None:
            raise ArgumentError("A replay uses no device. Drop --cluster.")
        _replay(replay, file.problem.space if file else None, config, strategy, warm_start, t4, json)
        return

    shape = sizes_from(operation, sizes) if operation else []
    tuner, devices = _tuner_and_devices(config, device, cluster)
    options: dict[str, Any] = {"retune": retune, "strategy": strategy}
    if suite is not None:
        ended = tuner.tune_suite(suite, export, dtype=dtype or "float32", progress=not json, devices=devices, **options)
        print_suite(ended, json)
        raise typer.Exit(int(any(entry.result is None for entry in ended.entries)))

    def describe(device: Device) -> Problem:
        return problem_for(device, what, shape, dtype or "float32")

    kinds = tuner._tune_each_kind(
        file.problem if file else describe,
        file.problem._tunable.name if file else operation.name if operation else "",
        not json,
        devices,
        None,
        lambda problem: _prior(warm_start, problem.space),
        **options,
    )
    if t4 is not None:
        formats.write_t4(t4, kinds[0].result)
    results = tuning_results(kinds[0].problem, kinds[0].result)
    print_tuned(kinds, results, shape, threshold, json)
    raise typer.Exit(int(not outputs.write(results)))


def _tuner_and_devices(
    config: TuningConfig, device: str | None, cluster: str | None
) -> tuple[KernelTuner, list[Device] | None]:
    backend, _, index = (part.strip() for part in (device or "").lower().rpartition(":"))
    if cluster is not None:
        if "," in (device or ""):
            raise ArgumentError("With --cluster, each worker offers one device. Give --device a backend, or drop it.")
        logging.disable(logging.CRITICAL)  # Dask logs a traceback for each fault that spoc goes on to explain
        return KernelTuner.for_cluster(cluster, config, device=(backend or None) if index == "all" else device), None
    if device is None or (index != "all" and "," not in device):
        return KernelTuner(config, device=device), None
    devices = choose_devices(device)
    return KernelTuner(config, device=devices[0]), devices


def _check_suite_options(suite: Path | None, export: Path | None, others: dict[str, Any]) -> None:
    if suite is None and export is not None:
        raise ArgumentError("--export is for a --suite. For other results, run `spoc cache export` afterwards.")
    if suite is not None and (given := [name for name, value in others.items() if value is not None]):
        raise ArgumentError(f"A suite lists all that is tuned. Drop {given[0]}, or --suite.")


def _check_is_file(what: str | None) -> str:
    if what is None or not (os.path.exists(what) or Path(what).suffix):
        problem = "Say what to tune." if what is None else f"Cannot tune {what!r}."
        raise ArgumentError(
            f"{problem} Try `spoc tune matmul 1024 1024 1024`, or `spoc tune problem.toml`. "
            f"The operations are {', '.join(definitions())}."
        )
    return what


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
