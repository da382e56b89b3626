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
    """The protocol of a search strategy, which chooses the next candidate to try.

    Pass the class as `strategy=`. It is called with `(space, seed, prior)`, where `prior` holds pairs of parameters and
    scores from elsewhere. Several proposals can be waiting for their scores at once.
    """

    def propose(self) -> Params | None:
        """Returns a valid candidate, or None if there are no more. One that was tried before is skipped."""

    def observe(self, params: Params, score: float | None) -> None:
        """Takes a candidate's score: lower is better, and None is a failure.

        It is also called for candidates that the strategy did not propose, such as the default.
        """


StrategyFactory: TypeAlias = Callable[[Space, int, Prior], Strategy]


class ExhaustiveSearch:
    """The "exhaustive" strategy: every valid candidate, in order."""

    def __init__(self, space: Space, seed: int, prior: Prior) -> None:
        self._remaining = iter(space)

    def propose(self) -> Params | None:
        return next(self._remaining, None)

    def observe(self, params: Params, score: float | None) -> None:
        pass


class RandomSearch(ExhaustiveSearch):
    """The "random" strategy: valid candidates in random order."""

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
    """The sequence of candidates to try: some fixed ones first, and then a strategy's. None comes twice."""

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
    """Minimises any function over a space, with one of the tuner's strategies and no device.

    Args:
        space: The candidates.
        objective: A function of the parameters that returns a score, such as milliseconds, or None for a failure.
        budget: The most candidates to evaluate. No candidate is evaluated twice.
        seed: The strategy's random seed.
        prior: Pairs of parameters and scores from elsewhere, which guide the "model" strategy.
        strategy: "model", "random", "exhaustive", or a class that follows `Strategy`.

    Returns:
        The best trial, with its score as `time_ms`. If every evaluation failed, its status is not `ok`.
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
