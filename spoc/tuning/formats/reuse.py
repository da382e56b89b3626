"""Uses recorded results: in place of a device, or to guide a new search."""

from collections.abc import Iterable

import attrs

from spoc.errors import ArgumentError, ArgumentTypeError
from spoc.tuning.records import Params, Trial
from spoc.tuning.space import Space
from spoc.tuning.strategies.base import StrategyFactory, search


def replay(
    trials: Iterable[Trial],
    budget: int = 100,
    seed: int = 0,
    prior: Iterable[tuple[Params, float | None]] = (),
    *,
    strategy: str | StrategyFactory = "model",
) -> list[Trial]:
    """Runs a search over recorded trials, with no device. Returns the trials that the strategy chose, in order.

    `trials` are such as `read_results` returns. `budget`, `seed`, `prior` and `strategy` are as for
    `spoc.tuning.search`.
    """
    listed = list(trials) if isinstance(trials, Iterable) else [trials]
    if not all(isinstance(trial, Trial) for trial in listed):
        raise ArgumentTypeError("replay takes a list of trials, such as read_results(path) returns.")
    space = Space.from_rows(trial.params for trial in listed)
    recorded = {space.point_of(trial.params): trial for trial in listed}
    asked: list[Trial] = []

    def look_up(params: Params) -> float | None:
        asked.append(recorded[space.point_of(params)])
        return asked[-1].time_ms if asked[-1].score is None else asked[-1].score

    search(space, look_up, budget, seed, prior, strategy=strategy)
    return asked


def within(space: Space, trials: list[Trial], label: str) -> list[Trial]:
    """The trials that are candidates in this space. Some tuners record the number 32 as "32" or 32.0."""
    by_text = {name: {str(value): value for value in values} for name, values in space.params.items()}
    found = []
    for trial in trials:
        params = {name: by_text.get(name, {}).get(str(value), value) for name, value in trial.params.items()}
        if (point := space.point_of(params)) is not None and space.allows(point):
            found.append(attrs.evolve(trial, params=space.params_of(point)))
    if not found:
        theirs = f"Its parameters are {', '.join(trials[0].params)}" if trials else "It is empty"
        raise ArgumentError(
            f"No result in {label} is a candidate of this problem. {theirs}, and the problem's are "
            f"{', '.join(space.params)}. Pass results with the same names and some of the same values."
        )
    return found
