"""`spoc tune --replay`: a search over recorded results, with no device."""

from pathlib import Path

import attrs

from spoc.cli.common import print_json
from spoc.cli.tune.options import SearchOptions
from spoc.errors import ArgumentError, TuningError
from spoc.text import format_ms, format_table, printable
from spoc.tuning import Space, Trial, formats
from spoc.tuning.formats.reuse import within
from spoc.tuning.records import format_params

_REPLAYED_TRIALS = 100


def replay_results(path: Path, problem_path: str | None, search: SearchOptions, t4: Path | None, json: bool) -> None:
    """With a problem file, only the results in its space are searched, and its own budget and strategy apply."""
    file = None if problem_path is None else formats.load_problem(problem_path)
    search = search if file is None else search.with_defaults_of(file)
    config = search.config()
    strategy = search.strategy_name
    recorded = formats.read_results(path)
    recorded = recorded if file is None else within(file.problem.space, recorded, str(path))
    if any(trial.params.keys() != recorded[0].params.keys() for trial in recorded):
        raise ArgumentError(f"The results in {path} do not all have the same parameters. Keep one kernel's in it.")
    optimum = _fastest(recorded, f"in {path}")
    budget = config.max_trials or (len(recorded) if strategy == "exhaustive" else _REPLAYED_TRIALS)
    prior = search.prior(Space.from_rows(trial.params for trial in recorded))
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
