"""One tuning run: trials until the budget is spent, then the best few once more, interleaved."""

import math
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from spoc.bench.comparing import is_slower
from spoc.bench.measurement import Measurement
from spoc.bench.sample_timer import ASLEEP_AFTER_SECS
from spoc.device import Device
from spoc.errors import SpocWarning, TuningError
from spoc.tuning.config import FIRST_TIMEOUT_SECS, TuningConfig
from spoc.tuning.executors.pool import Crews
from spoc.tuning.feed import Feed
from spoc.tuning.messages import FINALIST_MAX_RATIO, TrialFailed, TrialOptions, TrialTiming
from spoc.tuning.problems.problem import Problem
from spoc.tuning.records import Progress, Trial, TrialStatus, format_params, params_key
from spoc.tuning.scheduler import Lane, Lanes
from spoc.tuning.storage.database import Finalist
from spoc.tuning.storage.keys import launch_digest
from spoc.tuning.strategies.base import Proposals

_FINALISTS = 5
# Equal code at another address differs by about this much.
_MIN_LEAD = 0.02
_FINAL_SHARE_OF_BUDGET = 0.1
_FINAL_SECS = (0.25, 1.0)
_FINAL_ROUNDS = 11
_MIN_TIMEOUT_SECS = 2.0
_TIMEOUT_FACTOR = 50
_MAX_MESSAGE_LENGTH = 4000
# Past the budget, the search goes on for this many trials if none has worked yet.
_MAX_TRIALS_WITHOUT_SUCCESS = 20


def _score(trial: Trial) -> float:
    return math.inf if trial.score is None else trial.score


class TuningRun:
    def __init__(
        self,
        problem: Problem,
        config: TuningConfig,
        device: Device,
        executors: Crews,
        earlier: Sequence[Trial],
        keep: Callable[[Trial], None],
        report: Callable[[Progress], None],
    ) -> None:
        self._problem, self._config, self._keep, self._report = problem, config, keep, report
        self.trials = {params_key(trial.params): trial for trial in earlier}
        self.new_trials = 0
        self._accepted: frozenset[object] = frozenset()
        first_ok = next((trial.params for trial in earlier if trial.status is TrialStatus.OK), None)
        self._lanes = Lanes(problem, device, executors, self._options, first_ok)

    @property
    def _leader(self) -> Trial | None:
        return min((trial for trial in self.trials.values() if trial.score is not None), key=_score, default=None)

    @property
    def _final_secs(self) -> float:
        return min(max(_FINAL_SHARE_OF_BUDGET * self._config.max_tuning_time_secs, _FINAL_SECS[0]), _FINAL_SECS[1])

    def _is_spent(self) -> bool:
        budget = self._config.max_tuning_time_secs
        is_late = self._lanes.secs_at_work >= budget - min(self._final_secs, budget / 2)
        return is_late and self.new_trials >= (1 if self._leader else _MAX_TRIALS_WITHOUT_SUCCESS)

    def search(self, proposals: Proposals, most_trials: float) -> None:
        for trial in self.trials.values():
            proposals.observe(trial.params, trial.score)
        feed = Feed(self._lanes, proposals, most_trials, self._config.max_trials)
        for lane, params, outcome in feed.outcomes(self._is_spent):
            trial = self.trials[params_key(params)] = self._trial_from(params, outcome)
            self.new_trials += 1
            self._keep(trial)
            proposals.observe(trial.params, trial.score)
            self._tell("searching", lane, trial, most_trials)

    def _options(self, lane: Lane) -> TrialOptions:
        config, leader = self._config, self._leader
        timeout = FIRST_TIMEOUT_SECS
        if leader and leader.time_ms:
            timeout = max(_TIMEOUT_FACTOR * leader.time_ms / 1000, _MIN_TIMEOUT_SECS)
        return TrialOptions(
            warmups=config.warmup_iterations,
            samples=config.benchmark_iterations,
            accepted=self._accepted,
            is_asleep=time.monotonic() - lane.last_timed > ASLEEP_AFTER_SECS,
            timeout_secs=config.trial_timeout_secs or timeout,
            # Under an objective of the user's, a slow candidate can win.
            leader_ms=leader.time_ms if leader and self._problem._objective is None else None,
        )

    def _trial_from(self, params: dict[str, Any], outcome: TrialTiming | TrialFailed) -> Trial:
        if isinstance(outcome, TrialFailed):
            return Trial(params, outcome.status, message=outcome.message[:_MAX_MESSAGE_LENGTH])
        self._accepted |= outcome.accepted
        return self._measured(Trial(params, TrialStatus.OK, runs=outcome.runs), outcome.measurement)

    def _measured(self, trial: Trial, measurement: Measurement) -> Trial:
        score = self._problem._score(measurement, trial.params)
        return attrs.evolve(trial, time_ms=measurement.median_ms, samples_ms=measurement.samples_ms, score=score)

    def _tell(self, stage: str, lane: Lane, latest: Trial | None, most_trials: float) -> None:
        budget = self._config.max_tuning_time_secs
        by_time = self._lanes.secs_at_work / budget if budget else 1.0
        self._report(
            Progress(
                stage=stage,
                fraction=min(max(by_time, self.new_trials / max(most_trials, 1)), 1.0),
                trials=len(self.trials),
                failures=sum(trial.status is not TrialStatus.OK for trial in self.trials.values()),
                latest=latest,
                best=self._leader,
                worker=lane.executor.name,
                workers=sum(lane.is_ready for lane in self._lanes.present),
            )
        )

    def final(self) -> tuple[Finalist, ...]:
        """The finalists as the store keeps them, the best first. Their trials get the new times."""
        leader = self._leader
        if leader is None:
            raise TuningError(explain_failures(self._problem._tunable.name, list(self.trials.values())))
        self._warn_of_disagreement()
        ranked = sorted((trial for trial in self.trials.values() if trial.score is not None), key=_score)
        margin = (FINALIST_MAX_RATIO - 1) * abs(_score(leader))
        close = [
            trial for trial in ranked[:_FINALISTS] if self._at_best(trial) - _score(leader) < margin or trial is leader
        ]
        finalists = close + [trial for trial in ranked if trial.params == self._problem.default and trial not in close]
        was_raced = len(finalists) > 1
        if was_raced:
            try:
                finalists = self._race(finalists)
            except TrialFailed:
                return self._without_the_unreliable(finalists)
        return self._ranking(finalists, was_raced)

    def _at_best(self, trial: Trial) -> float:
        """A spell of noise in its trial should not keep a candidate out of the finals."""
        return min(trial.samples_ms, default=_score(trial)) if self._problem._objective is None else _score(trial)

    def _race(self, finalists: list[Trial]) -> list[Trial]:
        keys = [params_key(trial.params) for trial in finalists]
        round_ms = sum(trial.time_ms or 0 for trial in finalists)
        budget_ms = self._final_secs * 1000
        rounds = min(max(int(2 * budget_ms / round_ms), 1), _FINAL_ROUNDS)

        def race(lane: Lane) -> list[Measurement]:
            for key in keys:
                lane.prepared[key].result()
            options = self._options(lane)
            options = attrs.evolve(options, timeout_secs=options.timeout_secs + round_ms / 500)
            return lane.executor.final(keys, options, budget_ms, rounds)

        measurements = self._lanes.on_one(
            [trial.params for trial in finalists], race, lambda lane: self._tell("finals", lane, None, 0)
        )
        raced = sorted((self._measured(*pair) for pair in zip(finalists, measurements, strict=True)), key=_score)
        self.trials.update((params_key(trial.params), trial) for trial in raced)
        return raced

    def _without_the_unreliable(self, finalists: list[Trial]) -> tuple[Finalist, ...]:
        """One of them fails only now and then. Each is tried alone again, in the hope of seeing which."""
        lanes, candidates = self._lanes, [trial.params for trial in finalists]
        outcomes = lanes.on_one(
            candidates, lambda lane: [lanes.trial(lane, c, self._options(lane)) for c in candidates]
        )
        again = list(map(self._trial_from, candidates, outcomes))
        self.trials.update((params_key(trial.params), trial) for trial in again)
        if any(trial.score is None for trial in again):
            return self.final()
        warnings.warn(
            "A finalist failed once, and not when tried again. Check the kernel for races.",
            SpocWarning,
            stacklevel=2,
        )
        return self._ranking(sorted(again, key=_score), was_raced=False)

    def _ranking(self, finalists: list[Trial], was_raced: bool) -> tuple[Finalist, ...]:
        def ties(trial: Trial, other: Trial) -> bool:
            if not was_raced or trial is other:
                return False
            if self._problem._objective is not None:
                return math.isclose(_score(trial), _score(other), rel_tol=0.01)
            pair = trial.samples_ms, other.samples_ms
            if len(pair[0]) < _FINAL_ROUNDS:  # slow kernels get too few rounds for a test
                return not any(min(first) > (1 + _MIN_LEAD) * max(second) for first, second in (pair, pair[::-1]))
            return not any(is_slower(first, second, _MIN_LEAD) for first, second in (pair, pair[::-1]))

        return tuple(
            Finalist(
                params=trial.params,
                score=_score(trial),
                launch=launch_digest(self._problem, trial.params),
                ties=tuple(position for position, other in enumerate(finalists) if ties(trial, other)),
            )
            for trial in finalists
        )

    def _warn_of_disagreement(self) -> None:
        wrong = [trial for trial in self.trials.values() if trial.status is TrialStatus.WRONG_RESULT]
        if wrong and not self._problem._tunable.is_verified:
            warnings.warn(
                f"{len(wrong)} candidates of {self._problem._tunable.name}, such as {format_params(wrong[0].params)}, "
                "disagree with the first that ran, which may be the one that is wrong. Pass expected= to find out.",
                SpocWarning,
                stacklevel=2,
            )


def explain_failures(name: str, trials: list[Trial]) -> str:
    lines = [f"No candidate for {name} works. Of {len(trials)} tried:"]
    for status, count in Counter(trial.status for trial in trials).most_common():
        example = next(trial for trial in trials if trial.status is status)
        detail = "\n".join(f"    {line}" for line in example.message.splitlines()[:12])
        lines.append(
            f"  {count} ended in {status}, such as {format_params(example.params) or 'the only one'}:\n{detail}"
        )
    return "\n".join(lines)
