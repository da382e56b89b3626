"""Strategies: which candidate to try next."""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from spoc import checks
from spoc.errors import ArgumentError, ArgumentTypeError, TuningError
from spoc.tuning.records import Params, Trial, TrialStatus, params_key
from spoc.tuning.space import Space
from spoc.tuning.strategies.bayesian import BayesianSearch

Prior: TypeAlias = Sequence[tuple[Params, float | None]]
"""Results from another shape or device."""


class Strategy(Protocol):
    """Made by calling `make(space, seed, prior)`. Several proposals can be waiting for their scores."""

    def propose(self) -> Params | None:
        """A valid combination; None if there are no more. One that was tried before is skipped."""

    def observe(self, params: Params, score: float | None) -> None:
        """Lower is better, and None is a failure. Also told of candidates that it did not propose."""


StrategyFactory: TypeAlias = Callable[[Space, int, Prior], Strategy]


class ExhaustiveSearch:
    def __init__(self, space: Space, seed: int, prior: Prior) -> None:
        self._remaining = iter(space)

    def propose(self) -> Params | None:
        return next(self._remaining, None)

    def observe(self, params: Params, score: float | None) -> None:
        pass


class RandomSearch(ExhaustiveSearch):
    def __init__(self, space: Space, seed: int, prior: Prior) -> None:
        rng = random.Random(seed)
        listed = space.points
        if listed is None:
            self._remaining = iter(lambda: space.sample(rng), None)
        else:
            self._remaining = map(space.params_of, rng.sample(listed, len(listed)))


_STRATEGIES: dict[str, StrategyFactory] = {
    "model": BayesianSearch,
    "random": RandomSearch,
    "exhaustive": ExhaustiveSearch,
}
_MAX_REPEATS = 1000


def strategy_factory(strategy: str | StrategyFactory) -> StrategyFactory:
    if callable(strategy):
        return strategy
    if not isinstance(strategy, str) or strategy not in _STRATEGIES:
        raise ArgumentError(f"strategy must be one of {', '.join(map(repr, _STRATEGIES))}, not {strategy!r}.")
    return _STRATEGIES[strategy]


class Proposals:
    """Some first choices, then a strategy's; never one twice."""

    def __init__(self, space: Space, strategy: Strategy, first: Iterable[Params] = ()) -> None:
        self._space = space
        self._strategy = strategy
        self._first = iter(first)
        self._seen: set[str] = set()

    def next(self) -> dict[str, Any] | None:
        for _ in range(_MAX_REPEATS + len(self._seen)):
            params = next(self._first, None)
            if params is None and (params := self._strategy.propose()) is None:
                break
            if params not in self._space:
                raise TuningError(f"The strategy proposed {params!r}, which is not in the space. Propose only from it.")
            if params_key(params) not in self._seen:
                self._seen.add(params_key(params))
                return dict(params)
        return None

    def observe(self, params: Params, score: float | None) -> None:
        self._seen.add(params_key(params))
        self._strategy.observe(params, score)


def search(
    space: Space,
    objective: Callable[[dict[str, Any]], float | None],
    budget: int = 100,
    seed: int = 0,
    prior: Iterable[tuple[Params, float | None]] = (),
    *,
    strategy: str | StrategyFactory = "model",
) -> Trial:
    """A strategy alone, with no device. Returns the best of at most `budget` distinct evaluations.

    `objective(params)` gives milliseconds, or None for a failure.
    """
    if not isinstance(space, Space):
        raise ArgumentTypeError(f"space must be a Space, such as Space.from_rows(rows), not {type(space).__name__}.")
    checks.function("objective", objective)
    proposals = Proposals(
        space, strategy_factory(strategy)(space, checks.whole_number("seed", seed, 0), list(prior or ()))
    )
    first = space.params_of(space.first_point)
    best = Trial(first, TrialStatus.LAUNCH_ERROR, message="Every evaluation failed.")
    for _ in range(checks.whole_number("budget", budget, 1)):
        if (params := proposals.next()) is None:
            break
        ms = objective(dict(params))
        ms = float(ms) if ms is not None and math.isfinite(ms) else None
        proposals.observe(params, ms)
        if ms is not None and (best.time_ms is None or ms < best.time_ms):
            best = Trial(params, TrialStatus.OK, ms, score=ms)
    return best
