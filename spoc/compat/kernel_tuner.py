"""Kernel Tuner's `tune_kernel`, on spoc's tuner."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from spoc import checks
from spoc.compat import script
from spoc.compat.cache_file import CacheFile
from spoc.compat.scoring import Result, Scoring
from spoc.device import Device
from spoc.errors import ArgumentError, ArgumentTypeError, TuningError, UnsupportedError
from spoc.text import printable, suggestion
from spoc.tuner import KernelTuner
from spoc.tuning import Problem, Progress, Space, Trial, TuningConfig
from spoc.tuning.formats import conventions, cuda_source, replay
from spoc.tuning.formats.compiler_flags import read_flags
from spoc.tuning.records import Params, format_params

_REMEDIES = {
    "verify": "Use answer= and atol=",
    "texmem_args": "Pass the data as an argument",
    "compiler": "spoc uses NVRTC, or the OpenCL driver's compiler",
    "parallel": "Remove it",
    "observers": "spoc measures only time",
    "objectives": "Name one, with objective=",
}
_STRATEGIES = (
    *("brute_force", "random_sample", "bayes_opt", "genetic_algorithm", "diff_evo", "pso", "firefly_algorithm"),
    *("simulated_annealing", "dual_annealing", "basinhopping", "minimize", "mls", "greedy_mls", "ordered_greedy_mls"),
    *("greedy_ils", "skopt", "pyatf_strategies", "hybrid_vndx", "adaptive_tabu_greywolf"),
)
_GUIDED_TRIALS = 100
_RANDOM_FRACTION = 0.1


def tune_kernel(
    kernel_name: str,
    kernel_source: Any,
    problem_size: Any,
    arguments: Sequence[Any],
    tune_params: Mapping[str, Any],
    grid_div_x: Any = None,
    grid_div_y: Any = None,
    grid_div_z: Any = None,
    restrictions: Any = None,
    answer: Sequence[Any] | None = None,
    atol: float = 1e-6,
    *,
    verbose: bool = False,
    lang: str | None = None,
    device: int | str | Device = 0,
    platform: int = 0,
    smem_args: Mapping[str, Any] | None = None,
    cmem_args: Mapping[str, Any] | None = None,
    compiler_options: Sequence[str] | None = None,
    defines: Mapping[str, Any] | None = None,
    log: Any = None,
    iterations: int = 7,
    block_size_names: Sequence[str] | None = None,
    quiet: bool = False,
    strategy: str | None = None,
    strategy_options: Mapping[str, Any] | None = None,
    cache: Any = None,
    metrics: Mapping[str, Any] | None = None,
    simulation_mode: bool | None = None,
    objective: str | None = None,
    objective_higher_is_better: bool | None = None,
    seed: int | None = None,
    **unsupported: Any,
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Tunes a kernel with spoc, taking the arguments of Kernel Tuner's `tune_kernel`.

    Its guided strategies all run spoc's own search. docs/kernel-tuner.md compares the two in detail.

    Returns:
        `(results, env)`: a dict for each candidate with its parameters and its `time` in ms, and a dict that describes
            the device and has the `best_config`.

    Raises:
        UnsupportedError: An argument needs something that spoc lacks, such as `verify` or `observers`.
        TuningError: No candidate works.
    """
    _refuse(unsupported)
    params = Space(tune_params).params
    names = list(params)
    constraints = script.constraints_of(restrictions, names)
    space = Space(params, constraints)
    scoring = Scoring.of(names, metrics, objective, objective_higher_is_better)
    search, config = _search(strategy, strategy_options or {}, space, iterations, seed or 0)

    if simulation_mode:
        if not cache:
            raise ArgumentError("simulation_mode replays a cache. Name one with cache=.")
        recording = CacheFile(cache, None, kernel_name, problem_size, params, scoring.objective)
        results = _simulate(recording, space, scoring, search, config)
        return _conclude(results, {"device_name": recording.header["device_name"]}, scoring, names, quiet)

    flags, folders = read_flags(compiler_options or (), Path())
    block_names = script.block_names_of(block_size_names, names)
    grid, block = script.launch_of(problem_size, [grid_div_x, grid_div_y, grid_div_z], block_names, names)
    source = cuda_source.with_constant_memory(script.read_kernel(kernel_source, lang, folders), cmem_args or {})
    macros = conventions.standard_macros(grid, block, block_names) if defines is None else script.own_macros(defines)
    defined = names if defines is None else list(defines)
    source = script.without_macros(cuda_source.with_unroll_factors(source, defined), sorted({*names} - {*defined}))
    expected, rtol, atol = script.reference_of(answer, arguments, atol)
    chosen = script.choose_device(source.language, device, platform)

    file = CacheFile(cache, chosen.name, kernel_name, problem_size, params, scoring.objective) if cache else None
    known = [trial for trial in file.trials if trial.params in space] if file else []
    done = {tuple(trial.params[name] for name in names) for trial in known}
    if done:
        constraints.append(lambda values: tuple(values[name] for name in names) not in done)
    problem = Problem(
        source,
        kernel_name,
        arguments,
        params,
        constraints,
        grid,
        block,
        expected,
        rtol=rtol,
        atol=atol,
        shared_bytes=script.shared_bytes_of(smem_args, names),
        defines=lambda values: flags | macros(values),
        objective=None if scoring.is_time else scoring.score_measurement,
    )

    measured: dict[str, Trial] = {}

    def note(trial: Trial) -> None:
        if format_params(trial.params) not in measured and not quiet:
            print(printable(scoring.describe(scoring.result(trial), names)))
        measured[format_params(trial.params)] = trial

    if not quiet:
        print(printable(f"Using: {chosen.name} ({chosen.id})"))
    try:
        _measure(problem, chosen, search, config, known, scoring, note)
    finally:
        fresh = [scoring.result(trial) for trial in measured.values()]
        if file and fresh:
            file.save(fresh)
    env: dict[str, Any] = {"device_name": chosen.name, "device": chosen.id, "driver_version": chosen.info.driver}
    env |= {"iterations": iterations, "compiler_options": compiler_options}
    return _conclude([*map(scoring.result, known), *fresh], env, scoring, names, quiet)


def _refuse(unsupported: Mapping[str, Any]) -> None:
    if unknown := [name for name in unsupported if name not in _REMEDIES]:
        code = tune_kernel.__code__
        known = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        raise ArgumentTypeError(f"tune_kernel has no argument {', '.join(unknown)}. {suggestion(unknown[0], known)}")
    if used := [name for name, value in unsupported.items() if value]:
        raise UnsupportedError(" ".join(f"spoc does not support {name}=. {_REMEDIES[name]}." for name in used))


def _search(
    strategy: Any, options: Mapping[str, Any], space: Space, iterations: int, seed: int
) -> tuple[str, TuningConfig]:
    if not isinstance(strategy, str | None):
        raise UnsupportedError("spoc does not support an object as strategy. Pass a name, such as 'bayes_opt'.")
    if strategy is not None and strategy not in _STRATEGIES:
        raise UnsupportedError(f"spoc does not support strategy={strategy!r}. {suggestion(strategy, _STRATEGIES)}")
    if others := [name for name in options if name not in ("max_fevals", "time_limit", "fraction")]:
        raise UnsupportedError(
            f"spoc has its own search, and does not support {', '.join(map(repr, others))} in strategy_options. "
            "Keep only max_fevals, time_limit and fraction."
        )
    search = conventions.strategy_named(strategy or "brute_force")
    trials = None
    seconds = options.get("time_limit")
    if options.get("max_fevals") is not None:
        trials = math.ceil(checks.real_number("max_fevals", options["max_fevals"], allow_zero=False))
    elif search == "random" or "fraction" in options:
        fraction = checks.real_number("fraction", options.get("fraction", _RANDOM_FRACTION), allow_zero=False)
        trials = max(math.ceil(fraction * sum(1 for _ in space)), 1)
    elif search == "model" and seconds is None:
        trials = _GUIDED_TRIALS
    return search, TuningConfig(
        benchmark_iterations=checks.whole_number("iterations", iterations, 1),
        max_tuning_time_secs=math.inf if seconds is None else checks.real_number("time_limit", seconds),
        min_improvement_threshold=0,
        max_trials=trials,
        seed=seed,
    )


def _measure(
    problem: Problem,
    device: Device,
    search: str,
    config: TuningConfig,
    known: list[Trial],
    scoring: Scoring,
    note: Callable[[Trial], None],
) -> None:
    trials_left = None if config.max_trials is None else config.max_trials - len(known)
    if known and ((trials_left is not None and trials_left < 1) or next(iter(problem.space), None) is None):
        return

    def report(progress: Progress) -> None:
        if progress.latest is not None:
            note(progress.latest)

    prior: list[tuple[Params, float | None]] = [(trial.params, trial.time_ms) for trial in known if scoring.is_time]
    # A store of its own, since a script measures anew each time unless it names a cache.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        tuner = KernelTuner(attrs.evolve(config, cache_dir=Path(folder), max_trials=trials_left), device=device)
        try:
            for trial in tuner.tune(problem, strategy=search, prior=prior, progress=report).trials:
                note(trial)
        except TuningError:
            if not any(trial.time_ms for trial in known):
                raise


def _simulate(file: CacheFile, space: Space, scoring: Scoring, search: str, config: TuningConfig) -> list[Result]:
    recorded = [trial for trial in file.trials if trial.params in space]
    if search == "exhaustive" and config.max_trials is None:
        points = {space.point_of(trial.params) for trial in recorded}
        if missing := next((params for params in space if space.point_of(params) not in points), None):
            raise ArgumentError(f"{file.path} has no result for {format_params(missing)}. Run without simulation_mode.")
    if not recorded:
        raise ArgumentError(f"{file.path} has no result for these values. Run without simulation_mode.")
    scored = [attrs.evolve(trial, score=scoring.score(scoring.result(trial))) for trial in recorded]
    asked = replay(scored, config.max_trials or len(scored), config.seed, strategy=search)
    return [scoring.result(trial) for trial in asked]


def _conclude(
    results: list[Result], env: dict[str, Any], scoring: Scoring, names: list[str], quiet: bool
) -> tuple[list[Result], dict[str, Any]]:
    working = [result for result in results if scoring.score(result) is not None]
    if not working:
        raise TuningError(f"No configuration works. The first: {scoring.describe(results[0], names)}")
    best = min(working, key=lambda result: scoring.score(result) or 0)
    if not quiet:
        print(printable(f"Best by {scoring.objective}:\n{scoring.describe(best, names)}"))
    return results, env | {"best_config": best}
