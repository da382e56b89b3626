"""The default strategy: try what a Gaussian process expects to improve on the best."""

import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from spoc.tuning.records import Params
from spoc.tuning.space import Point, Space
from spoc.tuning.strategies.gaussian_process import GaussianProcess, Matrix, expected_improvement, normal_scores

_RANDOM_STARTS = 8
_PRIOR_STARTS = 3
_MAX_MODELLED = 120
_POOL = 1000
_FRESH_SAMPLES = 24
_LEADERS = 5
_MAX_ONE_HOT = 40
_PENDING_PER_QUICK_PICK = 4


def _encode(values: Sequence[Any]) -> list[tuple[Matrix, float]]:
    """Encodes a parameter's values as features, each with its initial weight.

    The features are a value's rank, whether it is a power of two, and a one-hot code.
    """
    count = len(values)
    parts = []
    if count > 2 and all(isinstance(value, int | float) for value in values):
        parts.append((np.argsort(np.argsort(values))[:, None] / (count - 1), 0.5))
        powers = [value > 0 and math.log2(value) % 1 == 0 for value in values]
        if len(set(powers)) > 1:
            parts.append((np.array(powers, float)[:, None], 0.05))
    if count == 2:
        parts.append((np.array([[0.0], [1.0]]), 0.1))
    elif 2 < count <= _MAX_ONE_HOT or (count > 2 and not parts):
        parts.append((np.eye(min(count, _MAX_ONE_HOT))[np.arange(count) % _MAX_ONE_HOT] / math.sqrt(2), 0.03))
    return parts


class BayesianSearch:
    """The "model" strategy. After a few starting points, it proposes the one with the highest expected improvement."""

    def __init__(self, space: Space, seed: int, prior: Sequence[tuple[Params, float | None]]) -> None:
        self._space = space
        self._rng = random.Random(seed)
        self._scores: dict[Point, float] = {}
        self._pending: dict[Point, None] = {}
        self._neighbours: dict[Point, list[Point]] = {}
        self._promising: list[Point] = []
        self._quick_picks = 0
        encodings = [(axis, *part) for axis, values in enumerate(space.params.values()) for part in _encode(values)]
        self._tables = [(axis, table) for axis, table, _ in encodings]
        groups = np.array([group for group, (_, table) in enumerate(self._tables) for _ in table.T], np.intp)
        weights = np.array([weight for _, _, weight in encodings])

        known = {point: _finite(ms) for params, ms in prior if (point := space.point_of(params)) is not None}
        self._prior = (
            _Prior(self._own_features, known, GaussianProcess(groups, weights))
            if len(known) > 1 and encodings
            else None
        )
        self._starts = [point for point in sorted(known, key=known.__getitem__)[:_POOL] if space.allows(point)]
        self._starts_left = min(_PRIOR_STARTS, len(self._starts))
        if self._prior:
            groups, weights = np.append(groups, len(weights)), np.append(weights, 0.05)
        self._model = GaussianProcess(groups, weights)

    def observe(self, params: Params, score: float | None) -> None:
        if (point := self._space.point_of(params)) is not None:
            self._pending.pop(point, None)
            self._scores[point] = _finite(score)

    def propose(self) -> Params | None:
        point = self._choose()
        if point is None:
            return None
        self._pending[point] = None
        return self._space.params_of(point)

    def _is_new(self, point: Point) -> bool:
        return point not in self._scores and point not in self._pending

    def _choose(self) -> Point | None:
        if self._starts_left:
            self._starts_left -= 1
            # The prior's points are taken some ranks apart, since its very best are usually much alike.
            if fresh := list(filter(self._is_new, self._starts)):
                return fresh[min(4 * len(self._scores | self._pending) ** 2, len(fresh) // 4)]
        begun = len(self._scores) + len(self._pending)
        if begun < _RANDOM_STARTS - 2 * bool(self._prior) or len(set(self._scores.values())) < 2:
            return next(iter(self._random_points(1)), None)

        ranked = sorted(self._scores, key=self._scores.__getitem__)
        near = [point for leader in ranked[:_LEADERS] for point in self._neighbours_of(leader)]
        # Many devices need proposals quickly. So late in a search, most proposals skip refitting the model, and rank
        # only the points near the best and those that looked promising last time.
        is_late = len(ranked) > _MAX_MODELLED and len(self._promising) > 1
        is_quick = is_late and self._quick_picks < len(self._pending) // _PENDING_PER_QUICK_PICK
        self._quick_picks = self._quick_picks + 1 if is_quick else 0
        pool = list(filter(self._is_new, dict.fromkeys([*near, *self._promising])))
        if not (is_quick and pool):
            far = self._random_points(_POOL if self._space.points is not None else _FRESH_SAMPLES)
            pool = list(filter(self._is_new, dict.fromkeys([*pool, *self._starts[:200], *far])))
        if not pool:
            return None
        modelled = _thin(ranked)
        features = self._features(modelled)
        targets = normal_scores(np.array([self._scores[point] for point in modelled]))
        if not is_quick:
            self._model.learn(features, targets, steps=4 if len(modelled) < 60 else 1)
        pending = self._features(list(self._pending)) if self._pending else None

        def rank(points: list[Point]) -> list[Point]:
            posterior = self._model.predict(features, targets, self._features(points), pending)
            return [
                points[index] for index in np.argsort(-expected_improvement(posterior, targets.min()), kind="stable")
            ]

        # A random sample alone would miss the optimum. So the neighbours of the two best points are ranked too, and the
        # best are kept for the next proposal.
        best = rank(pool)[:100]
        if not is_quick:
            uphill = (point for leader in best[:2] for point in self._neighbours_of(leader))
            best = rank(list(filter(self._is_new, dict.fromkeys([*best, *uphill]))))[:100]
        self._promising = best
        return best[0]

    def _random_points(self, count: int) -> list[Point]:
        listed = self._space.points
        if listed is not None:
            drawn = listed if len(listed) <= count else self._rng.choices(listed, k=count)
            return list(filter(self._is_new, drawn)) or self._any_of(list(filter(self._is_new, listed)))
        for max_steps in (2_000, 2_000, *[100_000] * (20 if count == 1 else 1)):
            samples = (self._space.sample_point(self._rng, max_steps) for _ in range(count))
            if fresh := [point for point in samples if point is not None and self._is_new(point)]:
                return fresh
        return []

    def _any_of(self, points: list[Point]) -> list[Point]:
        return self._rng.sample(points, min(len(points), _POOL))

    def _neighbours_of(self, point: Point) -> list[Point]:
        """The valid points that differ in one parameter."""
        if point not in self._neighbours:
            changed = (
                (*point[:axis], other, *point[axis + 1 :])
                for axis, values in enumerate(self._space.params.values())
                for other in range(max(point[axis] - 16, 0), min(point[axis] + 17, len(values)))
            )
            self._neighbours[point] = list(filter(self._space.allows, changed))
        return self._neighbours[point]

    def _own_features(self, points: list[Point]) -> Matrix:
        positions = np.array(points)
        return np.hstack([table[positions[:, axis]] for axis, table in self._tables])

    def _features(self, points: list[Point]) -> Matrix:
        own = self._own_features(points)
        return np.column_stack([own, self._prior.scores(points)]) if self._prior else own


class _Prior:
    """Each point's score on other sizes or devices, as one more feature. The model learns how far to trust it."""

    def __init__(
        self, features_of: Callable[[list[Point]], Matrix], known: dict[Point, float], model: GaussianProcess
    ) -> None:
        self._features_of = features_of
        self._model = model
        self._known = dict(zip(known, normal_scores(np.array(list(known.values()))).tolist(), strict=True))
        modelled = _thin(sorted(known, key=known.__getitem__))
        self._training = self._features_of(modelled), np.array([self._known[point] for point in modelled])
        model.learn(*self._training, steps=20)

    def scores(self, points: list[Point]) -> Matrix:
        if missing := [point for point in points if point not in self._known]:
            guesses = self._model.predict(*self._training, self._features_of(missing)).mean
            self._known.update(zip(missing, guesses.tolist(), strict=True))
        return np.array([self._known[point] for point in points])


def _thin(ranked: list[Point]) -> list[Point]:
    """Chooses the points to model: the best, and an even spread of the rest. The cost is cubic in their number."""
    if len(ranked) <= _MAX_MODELLED:
        return ranked
    half = _MAX_MODELLED // 2
    return ranked[:half] + [ranked[index] for index in np.linspace(half, len(ranked) - 1, half).astype(int)]


def _finite(score: float | None) -> float:
    """A score as a float, with infinity for a failure so that it ranks last."""
    return score if score is not None and math.isfinite(score) else math.inf
